"""For the API page: docstrings and defaults as `help` sees them, with the shared options in."""

import inspect

import griffe

import optaxclip


class AsImported(griffe.Extension):
    def on_function_instance(self, *, func, **_):
        live = getattr(optaxclip, func.name, None)
        if func.parent.path == getattr(live, "__module__", None):
            func.docstring.value = inspect.getdoc(live)
            for name, argument in inspect.signature(live).parameters.items():
                if isinstance(func.parameters[name].default, griffe.ExprName):
                    show = repr if name == "per" else str
                    func.parameters[name].default = show(argument.default)
