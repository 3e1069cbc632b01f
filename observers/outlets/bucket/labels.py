"""A run's labels in a bucket. Any machine may have edited them, so the two copies are joined and never replaced."""

from milepost.core.errors import DamageError
from milepost.core.store.folder import LABELS_NAME
from milepost.core.store.labels import LabelLog
from milepost.core.store.record_files import decode_record, encode_record
from milepost.observers.outlets.bucket.client import Bucket, OvertakenError
from milepost.observers.outlets.bucket.index import Changes, Entry, Index, Piece, read_index


def fetch_labels(bucket: Bucket, index: Index) -> LabelLog | None:
    """None if the bucket has none, or has lost them."""
    pieces = index.entry(LABELS_NAME).pieces
    if not pieces:
        return None
    key = index.key(LABELS_NAME, pieces[0])
    data = bucket.read(key)
    if data is None and read_index(bucket, index.name, index) is not index:
        raise OvertakenError(f"the labels of run {index.name!r} are being changed in {bucket}")
    try:
        return LabelLog.from_record(decode_record(data or b"", key), f"{bucket}/{key}")
    except DamageError:
        return None


def send_labels(bucket: Bucket, index: Index, log: LabelLog) -> Changes:
    data = encode_record(log.to_record(), indent=1).encode()
    piece = Piece.of(0, data)
    bucket.write_many([(index.key(LABELS_NAME, piece), data)])
    return {LABELS_NAME: Entry((piece,))}
