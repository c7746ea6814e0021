"""What may come next in a reply: schemas, regexes, grammars and the forms of tool calls, as masks over tokens.

`constraint` follows a reply with llguidance's matchers, which `grammars` makes: from a JSON schema (`schemas`), from
GBNF (`gbnf`, `lexemes`), from `lark`, or for calls from `tool_grammar`. `budget` refuses what would cost too much, by
the estimates in `patterns` and `schema_size`. `validation` checks a finished reply for what no mask can hold.
"""
