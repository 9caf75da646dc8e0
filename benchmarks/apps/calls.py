def identity(value):
    return value


async def async_identity(value):
    return value
