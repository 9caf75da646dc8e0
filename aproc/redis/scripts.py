"""The queues' logic in Redis, as Lua, so that each step is atomic.

An item is always in exactly one place: not yet taken, held by a consumer, or waiting for a retry.
The steps are written once, over a few primitives that each kind of queue supplies.
"""

# Every script gets the queue, its dead letters and these keys, then the group and the consumer.
STREAM_KEYS = ("alive", "retry", "history", "alone", "steady")
LIST_KEYS = (*STREAM_KEYS, "items", "owners", "serial")

_COMMON = """
local queue, dead, alive, retry, history, alone, steady, items, owners, serial = unpack(KEYS)
local group, me = ARGV[1], ARGV[2]
local call = redis.call
local WAITING = 'aproc:waiting'
local clock = call('TIME')
local now = clock[1] * 1000 + math.floor(clock[2] / 1000)
local function record(t)
  local fields = {}
  for i = 1, #t, 2 do fields[t[i]] = t[i + 1] end
  return fields
end
"""

STREAM = """
local function prepare()
  local outcome = redis.pcall('XGROUP', 'CREATE', queue, group, '0', 'MKSTREAM')
  if outcome.err and not outcome.err:find('BUSYGROUP') then error(outcome) end
end
local function fresh(count)
  local read = {'XREADGROUP', 'GROUP', group, me, 'COUNT', count, 'STREAMS', queue, '>'}
  local found = redis.pcall(unpack(read))
  if found and found.err then
    prepare()
    found = call(unpack(read))
  end
  return found and found[1][2] or {}
end
local function position()
  local last = call('XREVRANGE', queue, '+', '-', 'COUNT', 1)[1]
  return last and last[1] or '0-0'
end
local function held_by(consumer)
  local ids = {}
  for i, entry in ipairs(call('XPENDING', queue, group, '-', '+', 1000000, consumer)) do
    ids[i] = entry[1]
  end
  return ids
end
local function owner(id)
  local entry = redis.pcall('XPENDING', queue, group, id, id, 1)[1]
  return entry and entry[2]
end
local function hand(id, consumer)
  local entry = redis.pcall('XCLAIM', queue, group, consumer, 0, id)[1]
  return entry and entry[2]
end
local function remove(...) call('XACK', queue, group, ...) end
local function bury(id, body, reason)
  call('XADD', dead, '*', 'aproc:id', id, 'aproc:group', group, 'aproc:error', reason, unpack(body))
end
local function dismiss(consumer) call('XGROUP', 'DELCONSUMER', queue, group, consumer) end
local function before(a, b)
  local a1, a2 = a:match('(%d+)-(%d+)')
  local b1, b2 = b:match('(%d+)-(%d+)')
  if a1 ~= b1 then a2, b2 = a1, b1 end
  return #a2 < #b2 or (#a2 == #b2 and a2 < b2)
end
local function tidy()
  local floor
  for _, each in ipairs(call('XINFO', 'GROUPS', queue)) do
    local info = record(each)
    local needed = call('XPENDING', queue, info['name'])[2]
    if not needed then
      local last = info['last-delivered-id']
      local unread = call('XRANGE', queue, '(' .. last, '+', 'COUNT', 1)[1]
      needed = unread and unread[1]
    end
    if needed and (not floor or before(needed, floor)) then floor = needed end
  end
  if floor then call('XTRIM', queue, 'MINID', floor) else call('XTRIM', queue, 'MAXLEN', 0) end
end
local function backlog()
  local length = call('XLEN', queue)
  for _, each in ipairs(length > 0 and call('XINFO', 'GROUPS', queue) or {}) do
    local info = record(each)
    if info['name'] == group then
      if not call('XRANGE', queue, '(' .. info['last-delivered-id'], '+', 'COUNT', 1)[1] then
        return info['pending']
      end
      return math.min((info['lag'] or length) + info['pending'], length)
    end
  end
  return length
end
"""

LIST = """
local function prepare() end
local function fresh(count)
  local found = call('RPOP', queue, count) or {}
  local last = #found > 0 and call('INCRBY', serial, #found)
  for i, body in ipairs(found) do
    local id = string.format('%d-%d', now, last - #found + i)
    call('HSET', items, id, body)
    call('HSET', owners, id, me)
    found[i] = {id, body}
  end
  return found
end
local function position() return '' end
local function held_by(consumer)
  local ids = {}
  for id, holder in pairs(record(call('HGETALL', owners))) do
    if holder == consumer then ids[#ids + 1] = id end
  end
  return ids
end
local function owner(id) return call('HGET', owners, id) end
local function hand(id, consumer)
  local body = call('HGET', items, id)
  if body and consumer ~= WAITING then call('HSET', owners, id, consumer)
  else call('HDEL', owners, id) end
  return body
end
local function remove(...)
  call('HDEL', items, ...)
  call('HDEL', owners, ...)
end
local function bury(id, body, reason) call('LPUSH', dead, body) end
local function dismiss(consumer) end
local function tidy() end
local function backlog() return call('LLEN', queue) + call('HLEN', items) end
"""

# An item's history is three numbers: its deliveries, its failures, and the deaths it was near.
_RULES = """
local function finish(...)  -- true if any of them had a history
  remove(...)
  return call('HDEL', history, ...) > 0 and call('ZREM', retry, ...)
end
local function past(id)
  local tries, failures, deaths = (call('HGET', history, id) or '1 0 0'):match('(%d+) (%d+) (%d+)')
  return tonumber(tries), tonumber(failures), tonumber(deaths)
end
local function put_back(id, failure, death, attempts, delay)
  local body = hand(id, WAITING)
  if not body then
    finish(id)
    return false
  end
  local tries, failures, deaths = past(id)
  failures = failures + (failure and 1 or 0)
  if failure and failures >= tonumber(attempts) then
    bury(id, body, failure)
    finish(id)
    return true
  end
  local wait = failure and math.min(delay * 2 ^ (failures - 1), math.max(delay, 300000)) or 0
  call('HSET', history, id, table.concat({tries, failures, deaths + (death and 1 or 0)}, ' '))
  call('ZADD', retry, now + wait, id)
  return false
end
local function forget(consumer)
  dismiss(consumer)
  call('ZREM', alive, consumer)
  call('HDEL', alone, consumer)
end
"""

_STEPS = {
    # count, then the ids to acknowledge -> where to wait from, then {id, body, attempt, deaths}...
    "take": """
        local count = tonumber(ARGV[3])
        if #ARGV > 3 and finish(unpack(ARGV, 4)) then call('HDEL', alone, me) end
        local taken = {''}
        if count == 0 then return taken end
        call('ZADD', alive, now, me)
        for _, id in ipairs(call('ZRANGEBYSCORE', retry, '-inf', now, 'LIMIT', 0, count)) do
          call('ZREM', retry, id)
          local body = hand(id, me)
          if body then
            local tries, failures, deaths = past(id)
            call('HSET', history, id, table.concat({tries + 1, failures, deaths}, ' '))
            taken[#taken + 1] = {id, body, tries + 1, deaths}
            if deaths > 1 then return taken end
          else
            finish(id)
          end
        end
        if #taken <= count then
          for _, entry in ipairs(fresh(count + 1 - #taken)) do taken[#taken + 1] = entry end
        end
        if #taken == 1 then taken[1] = position() end
        return taken
    """,
    # id, reason, attempts, delay -> whether it went to the dead letters
    "fail": """
        if call('HGET', alone, me) == ARGV[3] then call('HDEL', alone, me) end
        if owner(ARGV[3]) ~= me then return false end
        return put_back(ARGV[3], ARGV[4], false, ARGV[5], tonumber(ARGV[6]))
    """,
    # id: if this consumer dies now, that item is to blame
    "isolate": "call('HSET', alone, me, ARGV[3])",
    # whether to leave, then the ids that this consumer knows it holds; it lets go of the others
    "release": """
        prepare()
        local known = {}
        for i = 4, #ARGV do known[ARGV[i]] = true end
        for _, id in ipairs(held_by(me)) do
          if not known[id] then put_back(id) end
        end
        if ARGV[3] == '1' then
          forget(me)
          tidy()
        end
    """,
    # channel prefix, whether to judge, two ages, attempts, delay -> our subscriptions, ids buried
    "tend": """
        prepare()
        call('ZADD', alive, now, me)
        local function subscriptions(consumer)
          return call('PUBSUB', 'NUMSUB', ARGV[3] .. consumer)[2]
        end
        local report = {subscriptions(me)}
        call('SET', steady, now, 'NX')
        call('PEXPIRE', steady, ARGV[5])
        local judge = ARGV[4] == '1' and now - call('GET', steady) > tonumber(ARGV[5])
        local quiet = judge and call('ZRANGEBYSCORE', alive, '-inf', now - ARGV[5]) or {}
        for _, other in ipairs(quiet) do
          local silence = now - call('ZSCORE', alive, other)
          if subscriptions(other) == 0 or silence > tonumber(ARGV[6]) then
            local culprit = call('HGET', alone, other)
            for _, id in ipairs(held_by(other)) do
              local failure = id == culprit and 'its worker died while running it alone'
              if put_back(id, failure, true, ARGV[7], tonumber(ARGV[8])) then
                report[#report + 1] = id
              end
            end
            forget(other)
          end
        end
        tidy()
        return report
    """,
}

# At maxmemory Redis refuses a script whose first write could need memory, which would leave a full
# queue full for good. This write changes nothing.
_EVEN_IF_FULL = "call('HDEL', alone, '')\n"


def build(primitives: str) -> dict[str, str]:
    steps = {name: _EVEN_IF_FULL + step for name, step in _STEPS.items()}
    steps["backlog"] = "return backlog()"
    return {name: _COMMON + primitives + _RULES + step for name, step in steps.items()}
