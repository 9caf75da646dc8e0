"""The queues' logic in Redis, as Lua, so that each step is atomic.

An item is always in exactly one place: not yet taken, held by a consumer, or waiting for a retry.
The steps are written once, over a few primitives that each kind of queue supplies.
"""

# Every script gets the queue, its dead letters, its retention, the reasons of a list's dead
# letters, and then these keys of the group. The last never exists. So a cluster runs no script
# while it moves a queue to another node, when the script might see only some of the keys.
KEYS = ["alive", "retry", "history", "alone", "steady", "items", "owners", "serial", "replayed"]
KEYS += ["never"]

MOST_BYTES = 4 << 20  # a step stops once it has read this much, so that it never holds Redis up
CHUNK = 16  # items that are read at once, before their sizes are known

# After this many workers have died while they held an item, it is retried with fewer beside it.
FEW_AT_A_TIME, ONE_AT_A_TIME, ALONE = 2, 3, 4

_COMMON = (
    f"""
local MOST_BYTES, CHUNK = {MOST_BYTES}, {CHUNK}
local FEW_AT_A_TIME, ONE_AT_A_TIME, ALONE = {FEW_AT_A_TIME}, {ONE_AT_A_TIME}, {ALONE}
"""
    + """
local queue, dead, kept_for, reasons, alive, retry, history, alone, steady = unpack(KEYS)
local items, owners, serial, replayed = unpack(KEYS, 10)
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
)

# An item's history is three numbers: its deliveries, its failures, and how many workers have died
# while they held it.
_RULES = """
local function finish(...)  -- true if any of them had a history
  remove(...)
  return call('HDEL', history, ...) > 0 and call('ZREM', retry, ...)
end
local function past(id)
  local tries, failures, deaths = (call('HGET', history, id) or '1 0 0'):match('(%d+) (%d+) (%d+)')
  return tonumber(tries), tonumber(failures), tonumber(deaths)
end
-- Take an item from its consumer. After a `failure`, which is a reason, the item is buried if it
-- has had its `attempts`, and otherwise waits for a backoff that begins at `delay` and is
-- multiplied by `wait`. With no failure, `wait` is the milliseconds to wait. `death` says that its
-- worker died. Returns true if the item was buried, or the error if it could not be.
local function put_back(id, failure, death, attempts, delay, wait)
  if not park(id) then
    finish(id)
    return false
  end
  local tries, failures, deaths = past(id)
  local outcome = false
  failures = failures + (failure and 1 or 0)
  if failure and failures >= tonumber(attempts) then
    local body = claim(id)
    outcome = body and bury(id, body, failure)
    if type(outcome) ~= 'table' or not outcome.err then
      finish(id)
      return body and true
    end
    park(id)
    outcome = outcome.err
  end
  if failure then wait = wait * math.min(delay * 2 ^ (failures - 1), math.max(delay, 300000)) end
  call('HSET', history, id, table.concat({tries, failures, deaths + (death and 1 or 0)}, ' '))
  call('ZADD', retry, now + math.floor(wait or 0), id)
  return outcome
end
local function forget(consumer)
  dismiss(consumer)
  call('DEL', holding(consumer))
  call('ZREM', alive, consumer)
  call('HDEL', alone, consumer)
end
"""

_STEPS = {
    # count, room for items with a history of deaths, all that room, the most bytes, the size of
    # the last item, whether the consumer reads new entries itself, then the ids to acknowledge
    # -> where to wait from, the size of the largest item, then {id, body, attempt, deaths}...
    "take": """
        local count, room, whole = tonumber(ARGV[3]), tonumber(ARGV[4]), tonumber(ARGV[5])
        local bytes_left, expected = tonumber(ARGV[6]), tonumber(ARGV[7])
        if #ARGV > 8 and finish(unpack(ARGV, 9)) then call('HDEL', alone, me) end
        local taken = {'', 0}
        if count == 0 then return taken end
        local function add(entry)
          local bytes = size(entry[2])
          count, bytes_left, taken[#taken + 1] = count - 1, bytes_left - bytes, entry
          if bytes > taken[2] then taken[2] = bytes end
        end
        call('ZADD', alive, now, me)
        for _, id in ipairs(call('ZRANGEBYSCORE', retry, '-inf', now, 'LIMIT', 0, count)) do
          local tries, failures, deaths = past(id)
          local weight = deaths >= ONE_AT_A_TIME and whole or deaths >= FEW_AT_A_TIME and 1 or 0
          if weight > room then
            call('ZADD', retry, now + 200, id)
          else
            call('ZREM', retry, id)
            local body = claim(id)
            if body then
              room = room - weight
              call('HSET', history, id, table.concat({tries + 1, failures, deaths}, ' '))
              add({id, body, tries + 1, deaths})
              if deaths >= ALONE or bytes_left <= 0 then return taken end
            else
              finish(id)
            end
          end
        end
        while count > 0 and bytes_left > 0 do
          local fits = math.ceil(bytes_left / math.max(taken[2] > 0 and taken[2] or expected, 1))
          local asked = math.min(count, CHUNK, fits)
          local entries = fresh(asked, ARGV[8] == '1')
          for _, entry in ipairs(entries) do add(entry) end
          if #entries < asked then break end
        end
        if #taken == 2 then taken[1] = position() end
        return taken
    """,
    # id, reason, attempts, delay, jitter -> 1 if it went to the dead letters, or why it could not
    # With no reason it has not failed, and the jitter is how long it is to wait.
    "fail": """
        local id, reason, attempts, delay, jitter = unpack(ARGV, 3)
        if call('HGET', alone, me) == id then call('HDEL', alone, me) end
        if owner(id) ~= me then return false end
        local failure = reason ~= '' and reason
        return put_back(id, failure, false, attempts, tonumber(delay), tonumber(jitter))
    """,
    # cursor, how many to look at, "count", "list", "replay" or "purge", then any chosen ids
    # -> the next cursor, how many it looked at, then {id, body, error}... or the ids it removed
    "dead": """
        local cursor, action, wanted = ARGV[3], ARGV[5], {}
        for i = 6, #ARGV do wanted[ARGV[i]] = true end
        local found, seen, bytes = {}, 0, 0
        while seen < tonumber(ARGV[4]) and bytes < MOST_BYTES do
          local place, letter, its_size = next_letter(cursor)
          if not place then break end
          cursor, seen, bytes = place, seen + 1, bytes + its_size
          if letter and action == 'count' then
            found[#found + 1] = 1
          elseif letter and action == 'list' then
            found[#found + 1] = {unpack(letter, 1, 3)}
          elseif letter and (#ARGV == 5 or wanted[letter[1]]) then
            cursor = remove_letter(place, letter, action == 'replay')
            found[#found + 1] = letter[1]
          end
        end
        return {cursor, seen, found}
    """,
    # id: if this consumer dies now, that item is to blame
    "isolate": "call('HSET', alone, me, ARGV[3])",
    # whether to leave, retention, then the ids that it knows it holds; it lets go of the others
    "release": """
        prepare()
        local known = {}
        for i = 5, #ARGV do known[ARGV[i]] = true end
        for _, id in ipairs(held_by(me)) do
          if not known[id] then put_back(id) end
        end
        if ARGV[3] == '1' then
          forget(me)
          tidy(ARGV[4])
        end
    """,
    # channel prefix, whether to judge, two ages, retention, where to look for dead letters
    # -> our subscriptions, whether there is more to do, the untrimmed length, whether there are
    #    dead letters, where to look next time, then the ids buried
    "tend": """
        local channel, may_judge, short_silence, long_silence, retention, cursor = unpack(ARGV, 3)
        local MORE, HAS_LETTERS, CURSOR = 2, 4, 5  -- places in the report
        prepare()
        call('ZADD', alive, now, me)
        local function subscriptions(consumer)
          return call('PUBSUB', 'NUMSUB', channel .. consumer)[2]
        end
        local report, moved = {subscriptions(me), 0, tidy(retention), -1, ''}, 0
        pcall(function() report[HAS_LETTERS], report[CURSOR] = has_letters(cursor) end)
        call('SET', steady, now, 'NX')
        call('PEXPIRE', steady, short_silence)
        local judge = may_judge == '1' and now - call('GET', steady) > tonumber(short_silence)
        local quiet = judge and call('ZRANGEBYSCORE', alive, '-inf', now - short_silence) or {}
        for _, other in ipairs(quiet) do
          local silence = now - call('ZSCORE', alive, other)
          if subscriptions(other) == 0 or silence > tonumber(long_silence) then
            local culprit = call('HGET', alone, other)
            for _, id in ipairs(held_by(other)) do
              local failure = id == culprit and 'its worker died while running it alone'
              moved = moved + 1
              if moved > 300 then  -- so that no step holds Redis up
                report[MORE] = 1
                return report
              end
              if put_back(id, failure, true, 0, 1000, failure and 1 or 0) == true then
                report[#report + 1] = id
              end
            end
            forget(other)
          end
        end
        return report
    """,
}

# At maxmemory Redis refuses a script whose first write could need memory, which would leave a full
# queue full for good. This write changes nothing.
_EVEN_IF_FULL = "call('HDEL', alone, '')\n"


def build(primitives: str) -> dict[str, str]:
    steps = {name: _EVEN_IF_FULL + step for name, step in _STEPS.items()}
    steps["backlog"] = "return backlog()"
    steps["count"] = "return count_entries(ARGV[3], ARGV[4])"
    steps["age"] = "return math.max(now - (oldest() or now), 0)"
    return {name: _COMMON + primitives + _RULES + step for name, step in steps.items()}
