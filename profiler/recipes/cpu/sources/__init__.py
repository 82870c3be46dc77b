"""Sources feed the loop nest: each reads lhs or rhs in one form."""
