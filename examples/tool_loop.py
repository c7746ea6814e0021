"""A tool loop. fable calls no tools, so this downloads a model that does (3.4 GB)."""

import json

import dotspec


def weather(city: str) -> str:
    """The weather in a city now."""
    return f"It is 21 °C and sunny in {city}."


with dotspec.load("hf:HuggingFaceTB/SmolLM2-1.7B-Instruct") as engine:
    messages = [{"role": "user", "content": "What is the weather in Oslo?"}]
    while (reply := engine.chat(messages, tools=[weather])).tool_calls:
        messages.append(reply.message)
        for call in reply.tool_calls:
            result = weather(**json.loads(call["function"]["arguments"]))
            messages.append({"role": "tool", "tool_call_id": call["id"], "content": result})
    print(reply.text)
