"""For the patch that does not declare `ConversationContext.timer`."""

from vllm.entrypoints.openai.responses.context import ConversationContext

from vllm_gemlite._legacy.timings_defaults import declare_attributes
from vllm_gemlite.timings import responses

declare_attributes()
ConversationContext.timer = None

timed_response = responses.timed_reply
timed_response_stream = responses.timed_stream
