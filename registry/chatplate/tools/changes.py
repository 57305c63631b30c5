"""What a comparison of two tool sets reports."""

from typing import Literal

from pydantic import BaseModel

Compatibility = Literal["yes", "unknown", "no"]


class ToolChange(BaseModel):
    tool: str
    path: str = ""
    change: str
    compatible: Compatibility
