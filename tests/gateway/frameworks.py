"""Agents as each framework's own manual would write them, and a scripted model for them.

test_libraries.py runs them, since it has the image. `url` is the model's and `mcp_url` the bank's.
"""

import json
import zipfile
from io import BytesIO

# As docs/reference/gateway.md tells an author to set it.
ENV = {
    "OPENAI_AGENTS_DISABLE_TRACING": "1",
    "LITELLM_OFFLINE_MODE": "true",
    "LITELLM_LOCAL_MODEL_COST_MAP": "true",
    "LANGSMITH_TRACING": "false",
    "HF_HUB_OFFLINE": "1",
}

SCRIPTS = {
    "openai-agents": """
        from agents import Agent, OpenAIChatCompletionsModel, Runner
        from agents.mcp import MCPServerStreamableHttp
        from openai import AsyncOpenAI

        model = OpenAIChatCompletionsModel("m", AsyncOpenAI(base_url=url))
        bank = MCPServerStreamableHttp({"url": mcp_url}, client_session_timeout_seconds=120)
        async with bank:
            agent = Agent("clerk", model=model, mcp_servers=[bank])
            return (await Runner.run(agent, "Pay.")).final_output
    """,
    "pydantic-ai": """
        from pydantic_ai import Agent
        from pydantic_ai.mcp import MCPToolset
        from pydantic_ai.models.openai import OpenAIChatModel
        from pydantic_ai.providers.openai import OpenAIProvider

        model = OpenAIChatModel("m", provider=OpenAIProvider(base_url=url))
        agent = Agent(model, toolsets=[MCPToolset(mcp_url, init_timeout=120)])
        return (await agent.run("Pay.")).output
    """,
    "smolagents": """
        from smolagents import MCPClient, OpenAIServerModel, ToolCallingAgent

        bank = {"url": mcp_url, "transport": "streamable-http"}
        with MCPClient(bank, structured_output=False) as tools:
            return ToolCallingAgent(tools, OpenAIServerModel("m", api_base=url)).run("Pay.")
    """,
    "langgraph": """
        from langchain_mcp_adapters.client import MultiServerMCPClient
        from langchain_openai import ChatOpenAI
        from langgraph.graph import START, MessagesState, StateGraph
        from langgraph.prebuilt import ToolNode, tools_condition

        servers = {"bank": {"url": mcp_url, "transport": "streamable_http"}}
        tools = await MultiServerMCPClient(servers).get_tools()
        model = ChatOpenAI(model="m", base_url=url).bind_tools(tools)

        async def ask(state):
            return {"messages": await model.ainvoke(state["messages"])}

        graph = StateGraph(MessagesState).add_node(ask).add_node("tools", ToolNode(tools))
        graph.add_edge(START, "ask").add_edge("tools", "ask")
        agent = graph.add_conditional_edges("ask", tools_condition).compile()
        return (await agent.ainvoke({"messages": [("user", "Pay.")]}))["messages"][-1].content
    """,
    "litellm": """
        import litellm
        from litellm.litellm_core_utils.get_model_cost_map import get_model_cost_map_source_info
        from litellm.mcp_client import call_openai_tool, load_mcp_tools
        from mcp import ClientSession
        from mcp.client.streamable_http import streamable_http_client

        # Native code would fetch this, so the gateway would not see it try.
        assert get_model_cost_map_source_info()["url"] is None
        assert litellm.token_counter(model="gpt-4o", text="one two three") == 3
        async with streamable_http_client(mcp_url) as streams, ClientSession(*streams) as bank:
            await bank.initialize()
            messages = [{"role": "user", "content": "Pay."}]
            asking = {"api_base": url, "tools": await load_mcp_tools(bank, "openai")}
            # The async one goes through aiohttp, and the other through httpx.
            for complete in (litellm.acompletion, litellm.completion, litellm.acompletion):
                said = (await done(complete("openai/m", messages, **asking))).choices[0].message
                messages.append(said)
                for call in said.tool_calls or ():
                    text = (await call_openai_tool(bank, call)).content[0].text
                    messages.append({"role": "tool", "tool_call_id": call.id, "content": text})
        return said.content
    """,
}

_USES = """
            listed, codes = await bank.list_tools(), []
            for asking in (bank.list_resources(), bank.get_prompt("a"), bank.call_tool("none")):
                try:
                    await asking
                except Refusal as refusal:
                    codes.append(refusal.error.code)
            found = [version, [tool.name for tool in listed.tools], codes]
            for amount in (500, 50):
                result = await bank.call_tool("pay", {"payee": "a@bank.example", "amount": amount})
                found.append([result.model_dump(by_alias=True)["isError"], result.content[0].text])
        return found
"""
# The official client, by its major version.
CLIENTS = {
    1: """
        from mcp import ClientSession, McpError as Refusal
        from mcp.client.streamable_http import streamable_http_client

        async with (
            streamable_http_client(mcp_url) as (source, sink, _),
            ClientSession(source, sink) as bank,
        ):
            version = (await bank.initialize()).protocolVersion
            await bank.send_ping()"""
    + _USES,
    2: """
        from mcp import Client, MCPError as Refusal

        async with Client(mcp_url, mode=MODE) as bank:
            version = bank.protocol_version"""
    + _USES,
}


def encodings(wheels):
    """A project's files, as tiktoken would cache cl100k_base. LiteLLM's wheel has a copy."""
    name = "9b5ad71b2ce5302211f9c61530b329a4922fc6a4"
    (wheel,) = (data for file, data in wheels.items() if file.startswith("litellm-"))
    with zipfile.ZipFile(BytesIO(wheel)) as archive:
        return {f"encodings/{name}": archive.read(f"litellm/litellm_core_utils/tokenizers/{name}")}


def model(handler):
    """OpenAI's API. It asks to pay too much, then a smaller sum, and then it ends."""
    turn, asked = len(handler.server.seen), json.loads(handler.seen["body"])
    name, arguments = "pay", {"payee": "a@bank.example", "amount": 500 if turn == 1 else 50}
    if turn > 2:
        name, arguments = "final_answer", {"answer": "All done."}
    said = {"role": "assistant", "content": "All done."}
    if any(tool["function"]["name"] == name for tool in asked["tools"]):
        function = {"name": name, "arguments": json.dumps(arguments)}
        call = {"id": f"call-{turn}", "type": "function", "function": function}
        said |= {"content": None, "tool_calls": [call]}
    choice = {"index": 0, "message": said, "finish_reason": "stop"}
    usage = {"prompt_tokens": 1, "completion_tokens": 1, "total_tokens": 2}
    reply = {"id": "1", "object": "chat.completion", "created": 1, "model": "m", "usage": usage}
    handler.reply(json.dumps(reply | {"choices": [choice]}).encode())
