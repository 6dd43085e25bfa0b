"""The part of ``benchmarks.rasa`` that runs in Rasa's own Python, in a bot's directory. Its arguments are messages."""

import asyncio
import json
import sys
from pathlib import Path

import jsonschema
import rasa
from rasa.core.agent import load_agent
from rasa.core.utils import AvailableEndpoints
from rasa.shared.nlu.training_data.loading import load_data
from rasa.shared.utils.schemas.events import USER_UTTERED


async def converse(model: str, messages: list[str]) -> list[list[str]]:
    """Return the bot's replies to each of ``messages``, whose parse results must satisfy Rasa's schema."""
    agent = await load_agent(model, endpoints=AvailableEndpoints.read_endpoints("endpoints.yml"))
    replies = []
    for message in messages:
        jsonschema.validate({"event": "user", "parse_data": await agent.parse_message(message)}, USER_UTTERED)
        replies.append([reply["text"] for reply in await agent.handle_text(message)])
    await agent.http_interpreter.session.close()
    return replies


def main() -> None:
    model = rasa.train("domain.yml", "config.yml", ["data"]).model
    replies = asyncio.run(converse(model, sys.argv[1:]))
    synonyms = load_data("export.yml").entity_synonyms  # validates the file against Rasa's schema
    Path("report.json").write_text(json.dumps({"rasa": rasa.__version__, "replies": replies, "exported": synonyms}))


if __name__ == "__main__":
    main()
