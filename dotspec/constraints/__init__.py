"""What may come next in a reply: schemas, regexes, grammars and the forms of tool calls, as masks over tokens."""
