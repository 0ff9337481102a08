"""A file's records as documents: texts and conversations.

A log may spread one exchange over several records: a request, then its reply or the reply's chunks.
"""

from collections.abc import Iterable, Iterator

from ggufkit.errors import InputError
from ggufkit.text.allowance import Allowance, weight_of
from ggufkit.text.exchanges import Exchange, exchange_of
from ggufkit.text.losses import Losses
from ggufkit.text.messages import Conversation, Malformed
from ggufkit.text.records import Record
from ggufkit.text.replies import Stream, is_chunk
from ggufkit.units import MIB

_MOST_WAITING = 32 * MIB  # a heavier request is not kept in memory for a reply that may follow


def documents_of(
    records: Iterable[Record], field: str | None, losses: Losses, allowance: Allowance
) -> Iterator[tuple[str, str | Conversation]]:
    """Each with the place where it starts."""
    waiting: tuple[str, Exchange] | None = None
    place = ""
    try:
        for place, record in records if field else _with_streams_joined(records, allowance):
            allowance.require(weight := weight_of(record), place)
            exchange, start = exchange_of(record, field, losses), place
            if waiting and exchange.request is None and exchange.reply is not None:
                start, exchange.request = waiting[0], waiting[1].request
            elif waiting:
                yield waiting[0], waiting[1].document(losses)
            waiting = (start, exchange) if exchange.unanswered and weight <= _MOST_WAITING else None
            if not waiting:
                yield start, exchange.document(losses)
            del record, exchange  # before the next is read
        if waiting:
            yield waiting[0], waiting[1].document(losses)
    except Malformed as error:
        raise InputError(f"{place}: {error}") from None
    except RecursionError:
        raise InputError(f"{place}: it is nested too deeply", "Correct or remove it") from None


def _with_streams_joined(records: Iterable[Record], allowance: Allowance) -> Iterator[Record]:
    stream, start, identifier, weight = None, "", None, 0
    for place, record in records:
        if stream and not (is_chunk(record) and record.get("id") == identifier):
            yield start, stream.whole()
            stream = None
        if not is_chunk(record):
            yield place, record
            del record
            continue
        if not stream:
            stream, start, identifier, weight = Stream(), place, record.get("id"), 0
        stream.add(record)
        allowance.require(weight := weight + len(str(record)), start)
    if stream:
        yield start, stream.whole()
