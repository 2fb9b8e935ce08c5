"""The usual tool loop on each SDK. The clients check every reply and event against their types."""

import json

import anthropic
import openai
from google import genai
from google.genai import types

SYSTEM = "Be brief."
SCHEMA = {"type": "object", "properties": {"command": {"type": "string"}}, "required": ["command"]}


class Agent:
    """`step` asks the model once, and returns its text, its calls as (ID, command) and its stop reason."""

    def __init__(self, env, stream):
        self.stream, self.history, self.requests = stream, [{"role": "user", "content": "Fix it."}], 0
        self.client = self.connect(env)

    def connect(self, env):
        return openai.OpenAI(**self.options(openai, env["OPENAI_BASE_URL"], env["OPENAI_API_KEY"]))

    def options(self, sdk, url, key):
        def count(_):
            self.requests += 1

        http = sdk.DefaultHttpxClient(event_hooks={"request": [count]})
        return {"base_url": url, "api_key": key, "http_client": http, "_strict_response_validation": True}


class Chat(Agent):
    cut = "length"

    def step(self):
        request = {
            "model": "asked-for",
            "messages": [{"role": "system", "content": SYSTEM}, *self.history],
            "tools": [{"type": "function", "function": {"name": "bash", "parameters": SCHEMA}}],
        }
        if self.stream:
            with self.client.chat.completions.stream(**request, stream_options={"include_usage": True}) as stream:
                reply = stream.until_done().current_completion_snapshot
        else:
            reply = self.client.chat.completions.create(**request)
        assert (reply.model, reply.usage.prompt_tokens, reply.usage.completion_tokens) == ("asked-for", 11, 5)
        message = reply.choices[0].message
        self.history.append(message)
        calls = [(c.id, json.loads(c.function.arguments)["command"]) for c in message.tool_calls or []]
        return message.content or "", calls, reply.choices[0].finish_reason

    def report(self, results):
        self.history += [{"role": "tool", "tool_call_id": id, "content": text} for id, text in results]


class Messages(Agent):
    cut = "max_tokens"

    def connect(self, env):
        return anthropic.Anthropic(**self.options(anthropic, env["ANTHROPIC_BASE_URL"], env["ANTHROPIC_API_KEY"]))

    def step(self):
        request = {
            "model": "asked-for",
            "max_tokens": 1000,
            "system": SYSTEM,
            "messages": self.history,
            "tools": [{"name": "bash", "input_schema": SCHEMA}],
        }
        if self.stream:
            with self.client.messages.stream(**request) as stream:
                reply = stream.get_final_message()
        else:
            reply = self.client.messages.create(**request)
        assert (reply.model, reply.usage.input_tokens, reply.usage.output_tokens) == ("asked-for", 11, 5)
        self.history.append({"role": "assistant", "content": reply.content})
        text = "".join(b.text for b in reply.content if b.type == "text")
        return text, [(b.id, b.input["command"]) for b in reply.content if b.type == "tool_use"], reply.stop_reason

    def report(self, results):
        blocks = [{"type": "tool_result", "tool_use_id": id, "content": text} for id, text in results]
        self.history.append({"role": "user", "content": blocks})


class Responses(Agent):
    cut = "incomplete"
    tools = ({"type": "function", "name": "bash", "parameters": SCHEMA, "strict": False},)

    def ask(self):
        request = {"model": "asked-for", "instructions": SYSTEM, "input": self.history, "tools": self.tools}
        if self.stream:
            with self.client.responses.stream(**request) as stream:
                events = list(stream)
            reply = events[-1].response
            assert "".join(e.delta for e in events if e.type == "response.output_text.delta") == reply.output_text
        else:
            reply = self.client.responses.create(**request)
        assert (reply.model, reply.usage.input_tokens, reply.usage.output_tokens) == ("asked-for", 11, 5)
        self.history += reply.output
        return reply

    def step(self):
        reply = self.ask()
        calls = [(i.call_id, json.loads(i.arguments)["command"]) for i in reply.output if i.type == "function_call"]
        return reply.output_text, calls, reply.status

    def report(self, results):
        self.history += [{"type": "function_call_output", "call_id": id, "output": text} for id, text in results]


class Gemini(Agent):
    cut = "MAX_TOKENS"

    def connect(self, env):
        def count(_):
            self.requests += 1

        self.history = [types.UserContent("Fix it.")]
        http = types.HttpOptions(
            base_url=env["GOOGLE_GEMINI_BASE_URL"],
            client_args={"event_hooks": {"request": [count]}},
            retry_options=types.HttpRetryOptions(attempts=3),
        )
        return genai.Client(api_key=env["GEMINI_API_KEY"], http_options=http)

    def step(self):
        tool = types.Tool(function_declarations=[types.FunctionDeclaration(name="bash", parameters=SCHEMA)])
        config = types.GenerateContentConfig(system_instruction=SYSTEM, tools=[tool])
        request = {"model": "asked-for", "contents": self.history, "config": config}
        if self.stream:
            [reply] = self.client.models.generate_content_stream(**request)
        else:
            reply = self.client.models.generate_content(**request)
        usage, [candidate] = reply.usage_metadata, reply.candidates
        assert (reply.model_version, usage.prompt_token_count, usage.candidates_token_count) == ("asked-for", 11, 5)
        self.history.append(candidate.content)
        text = "".join(part.text or "" for part in candidate.content.parts)
        return text, [(c.id, c.args["command"]) for c in reply.function_calls or []], candidate.finish_reason

    def report(self, results):
        answers = [types.FunctionResponse(id=id, name="bash", response={"output": text}) for id, text in results]
        self.history.append(types.UserContent([types.Part(function_response=answer) for answer in answers]))
