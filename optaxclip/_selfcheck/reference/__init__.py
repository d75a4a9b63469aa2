"""The formulas in float64 NumPy. They share no code with what they judge."""
