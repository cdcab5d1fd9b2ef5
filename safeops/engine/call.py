"""One call under way: it launches steps, and hands each one's tokens to their requests."""

from collections import deque

from safeops.engine.requests import Completion, Event, Request
from safeops.engine.runner import Results, Runner
from safeops.engine.scheduler import Scheduler, Step
from safeops.engine.text import Detokenizer, TextStream


def runs_ahead(runner: Runner) -> bool:
    """Whether the host prepares a step while the device runs the one before it."""
    return runner.device.type == "cuda"


def _ends_a_match(request: Request) -> bool:
    """Whether its last token ended a regex's or a schema's text. It is no part of that text."""
    machine = request.constraint
    return request.finish_reason == "stop" and machine is not None and bool(machine.eos_token_ids)


class Call:
    def __init__(
        self, scheduler: Scheduler, runner: Runner, detokenizer: Detokenizer | None, streams: bool
    ) -> None:
        self._scheduler, self._runner, self._detokenizer = scheduler, runner, detokenizer
        self._streams = streams
        self._decodes_each_token = detokenizer is not None and (streams or bool(detokenizer.stops))
        self._under_way: deque[tuple[Step, Results]] = deque()
        self._texts: dict[Request, TextStream] = {}
        self._cut_texts: dict[Request, str] = {}  # of those that met a stop string

    @property
    def is_done(self) -> bool:
        return not (self._scheduler.has_work or self._under_way)

    def advance(self) -> list[Event]:
        """Launch a step, and return the tokens that have arrived."""
        if self._streams:  # Its reader may have called train() or eval() since the last step.
            self._runner.note_training()
        if (step := self._scheduler.schedule()) is not None:
            self._under_way.append((step, self._runner.run(step)))
            if len(self._under_way) == 1 and runs_ahead(self._runner):
                return []
        step, results = self._under_way.popleft()
        pairs = zip(step.requests, results.wait(), strict=False)  # The results end with padding.
        return [self._deliver(x, *result) for x, result in pairs if x.finish_reason is None]

    def _deliver(
        self, request: Request, token: int, logprob: float, sampled_logprob: float
    ) -> Event:
        if token < 0:
            other = (
                "" if request.constraint is None else " Or its constraint allows no token there."
            )
            raise RuntimeError(
                f"The model's logits for prompt {request.prompt_index} hold NaN or inf, after "
                f"{len(request.tokens)} new tokens. Check its weights, or try a wider dtype.{other}"
            )
        request.tokens.append(token)
        request.logprobs.append(logprob)
        request.sampled_logprobs.append(sampled_logprob)
        is_end = token in self._runner.end_tokens
        if is_end or len(request.tokens) == request.max_new_tokens:
            request.finish_reason = "stop" if is_end else "length"
        text = self._decode(request, token) if self._decodes_each_token else None
        if request.finish_reason is not None:
            self._scheduler.retire(request)
            self._texts.pop(request, None)
        return Event(request.index, token, request.finish_reason, text, logprob, sampled_logprob)

    def _decode(self, request: Request, token: int) -> str:
        assert self._detokenizer is not None
        if (stream := self._texts.get(request)) is None:
            stream = self._texts[request] = TextStream(self._detokenizer)
        is_last = request.finish_reason is not None
        text = stream.push(None if _ends_a_match(request) else token, is_last)
        if stream.stopped:
            request.finish_reason, self._cut_texts[request] = "stop", "".join(stream.pieces)
        return text

    def completion(self, request: Request) -> Completion:
        assert request.finish_reason is not None
        text = self._cut_texts.get(request)
        if text is None and self._detokenizer is not None:
            text = self._detokenizer.decode(
                request.tokens[: -1 if _ends_a_match(request) else None]
            )
        return Completion(
            request.tokens, text, request.finish_reason, request.logprobs, request.sampled_logprobs
        )
