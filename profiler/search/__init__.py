"""Spending a budget on an operation's configs."""
