"""JSON schemas, grammars, thinking budgets, and the token masks that follow from them."""
