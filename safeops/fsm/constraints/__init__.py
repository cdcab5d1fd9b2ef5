"""Builds the tables of a machine that allows only the text that a regex or a JSON schema does.

json_schema → regex → automaton, which reads bytes → tokens, which reads ids
"""

from safeops.fsm.constraints.api import from_json_schema, from_regex
from safeops.fsm.constraints.tokens import Tables, text_checksum

__all__ = ["Tables", "from_json_schema", "from_regex", "text_checksum"]
