"""Limits that follow the history of the norms. A zero norm never enters a history."""
