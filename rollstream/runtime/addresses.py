from rollstream.log.addresses import ADDRESS_VARIABLE

__all__ = ["ADDRESS_VARIABLE"]
