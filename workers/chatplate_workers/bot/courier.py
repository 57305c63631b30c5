from chatplate_workers.bot.dispatcher import handle as tend

__all__ = ["tend"]
