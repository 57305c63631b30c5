from chatplate_workers.round_trip import checked_files as rehearsed_files
from chatplate_workers.round_trip import checked_record as rehearsed_record

__all__ = ["rehearsed_files", "rehearsed_record"]
