"""The Lark grammars that hold a reply to its model's format for reasoning and tool calls."""
