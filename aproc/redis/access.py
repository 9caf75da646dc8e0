"""Refusing, at the start, a Redis user who may not run all that a queue needs."""

from redis.exceptions import NoPermissionError

from aproc.errors import AprocError
from aproc.redis.connection import QueueConnection

# Each command with arguments that Redis would accept. K stands for the queue's key.
_COMMON = (
    "ECHO x, EVALSHA x 0, SUBSCRIBE C, PUBSUB NUMSUB, TIME, GET K, SET K x, DEL K, PEXPIRE K 1,"
    " HGET K x, HSET K x x, HDEL K x, HLEN K, HEXISTS K x, HGETALL K, HRANDFIELD K, SADD K x,"
    " SREM K x, SMEMBERS K, ZADD K 0 x, ZREM K x, ZSCORE K x, ZRANGEBYSCORE K 0 0"
)
STREAM = (
    f"{_COMMON}, EXISTS K, LPOP K, RPUSH K x, XDEL K 0, XADD K * x x, XLEN K,"
    " XRANGE K - +, XREAD STREAMS K 0,"
    " XREADGROUP GROUP x x STREAMS K 0, XACK K x 0, XCLAIM K x x 0 0, XPENDING K x, XINFO GROUPS K,"
    " XGROUP CREATE K x 0, XGROUP DELCONSUMER K x x, XTRIM K MINID 0"
)
LIST = (
    f"{_COMMON}, INCRBY K 1, LLEN K, LPUSH K x, RPOP K, BLMOVE K K LEFT LEFT 0, LINDEX K 0,"
    " LPOS K x, LREM K 0 x, ZLEXCOUNT K - +, ZRANGEBYLEX K - +"
)

# Redis 7 can say whether a command is allowed without running it. Before that, only TIME is tried.
_CHECK = """
local denied = {}
for sample in ARGV[1]:gmatch('[^,]+') do
  local words = {}
  for word in sample:gmatch('%S+') do
    words[#words + 1] = word == 'K' and KEYS[1] or word == 'C' and ARGV[2] or word
  end
  local is_allowed
  if redis.acl_check_cmd then is_allowed = redis.acl_check_cmd(unpack(words))
  else is_allowed = words[1] ~= 'TIME' or not redis.pcall('TIME').err end
  if not is_allowed then denied[#denied + 1] = words[1] end
end
return denied
"""


async def check(connection: QueueConnection, queue: str, channel: str, needed: str) -> None:
    try:
        denied = [
            each.decode()
            for each in await connection.command("EVAL", _CHECK, 1, queue, needed, channel)
        ]
    except NoPermissionError:
        denied = ["EVAL"]
    try:
        await connection.raw("ECHO", "x")
    except NoPermissionError:
        denied.append("ECHO")
    if denied:
        names = sorted({"EVAL", *(sample.split()[0] for sample in needed.split(","))})
        refused = ", ".join(sorted(set(denied)))
        raise AprocError(
            f"cannot use the queue {queue}: its Redis user may not run {refused}. It needs the"
            f" queue's keys, the keys and channels aproc:*, and the commands {' '.join(names)}"
        )
