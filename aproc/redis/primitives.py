"""How each kind of queue stores its items, as the Lua functions that the steps are written over."""

# Items that aproc itself keeps while they are in hand: all of a list's, and a stream's replays.
_KEPT = """
local function holding(consumer) return owners .. ':' .. consumer end
local function keep(id, body)
  call('HSET', items, id, body)
  call('HSET', owners, id, me)
  call('SADD', holding(me), id)
end
local function kept_by(consumer)
  local ids = {}
  if consumer:sub(-2) == '~2' then
    for _, id in ipairs(call('SMEMBERS', holding(consumer))) do
      if call('HGET', owners, id) == consumer then ids[#ids + 1] = id end
    end
  else  -- a consumer of 0.1 has no set of its own
    for id, holder in pairs(record(call('HGETALL', owners))) do
      if holder == consumer then ids[#ids + 1] = id end
    end
  end
  return ids
end
local function park_kept(id)
  local holder = call('HGET', owners, id)
  if holder then call('SREM', holding(holder), id) end
  call('HDEL', owners, id)
  return call('HEXISTS', items, id) == 1
end
local function claim_kept(id)
  if not park_kept(id) then return false end
  call('HSET', owners, id, me)
  call('SADD', holding(me), id)
  return call('HGET', items, id)
end
local function drop_kept(...)
  if call('HDEL', items, ...) > 0 then
    call('HDEL', owners, ...)
    call('SREM', holding(me), ...)
  end
end
local function oldest_kept()
  local oldest
  for _, id in ipairs(call('HRANDFIELD', items, 1000)) do
    oldest = math.min(oldest or math.huge, tonumber(id:match('^%d+')))
  end
  return oldest
end
"""

# A replayed entry may have left the stream. Its id is the old one with an "r" after it.
STREAM = (
    _KEPT
    + """
local function is_replay(id) return id:sub(-1) == 'r' end
local function prepare()
  local outcome = redis.pcall('XGROUP', 'CREATE', queue, group, '0', 'MKSTREAM')
  if outcome.err and not outcome.err:find('BUSYGROUP') then error(outcome) end
end
local function size(fields)
  local bytes = 0
  for i = 1, #fields do bytes = bytes + #fields[i] end
  return bytes
end
local function fresh(count, only_replays)
  local again = call('LPOP', replayed, count)
  if again then
    for i, id in ipairs(again) do
      local body = claim_kept(id)
      again[i] = {id, body and cmsgpack.unpack(body) or {}}
    end
    return again
  end
  if only_replays then return {} end
  local read = {'XREADGROUP', 'GROUP', group, me, 'COUNT', count, 'STREAMS', queue, '>'}
  local found = redis.pcall(unpack(read))
  if found and found.err then
    prepare()
    found = call(unpack(read))
  end
  return found and found[1][2] or {}
end
local function own_group()
  for _, each in ipairs(call('EXISTS', queue) > 0 and call('XINFO', 'GROUPS', queue) or {}) do
    local info = record(each)
    if info['name'] == group then return info end
  end
end
local function position()
  if not own_group() then prepare() end
  return own_group()['last-delivered-id']
end
local function held_by(consumer)
  local ids = consumer:sub(-2) == '~2' and kept_by(consumer) or {}
  for _, entry in ipairs(call('XPENDING', queue, group, '-', '+', 1000000, consumer)) do
    ids[#ids + 1] = entry[1]
  end
  return ids
end
local function owner(id)
  if is_replay(id) then return call('HGET', owners, id) end
  local entry = redis.pcall('XPENDING', queue, group, id, id, 1)[1]
  return entry and entry[2]
end
local function park(id)
  if is_replay(id) then return park_kept(id) end
  return redis.pcall('XCLAIM', queue, group, WAITING, 0, id, 'JUSTID')[1]
end
local function claim(id)
  if is_replay(id) then
    local body = claim_kept(id)
    return body and cmsgpack.unpack(body)
  end
  local entry = redis.pcall('XCLAIM', queue, group, me, 0, id)[1]
  return entry and entry[2]
end
local function remove(...)
  if type(redis.pcall('XACK', queue, group, ...)) == 'number' then return end
  drop_kept(...)  -- a replay's id is none that XACK takes
  for _, id in ipairs({...}) do
    if not is_replay(id) then call('XACK', queue, group, id) end
  end
end
local function bury(id, body, reason)
  if #body > 7000 then body = {'aproc:packed', cmsgpack.pack(body)} end  -- Lua's stack holds 8000
  local marks = {'aproc:id', id:match('^[%d-]+'), 'aproc:group', group, 'aproc:error', reason}
  for i, mark in ipairs(marks) do table.insert(body, i, mark) end
  return redis.pcall('XADD', dead, '*', unpack(body))
end
local function next_letter(cursor)  -- its place, and the letter itself if it is this group's
  local entry = call('XRANGE', dead, cursor == '' and '-' or '(' .. cursor, '+', 'COUNT', 1)[1]
  if not entry then return end
  local fields, body = entry[2], {}
  if fields[4] ~= group then return entry[1], false, size(fields) end
  for i = 7, #fields do body[i - 6] = fields[i] end
  if body[1] == 'aproc:packed' then body = cmsgpack.unpack(body[2]) end
  return entry[1], {fields[2], body, fields[6]}, size(fields)
end
local function remove_letter(place, letter, is_replayed)  -- returns the cursor to go on from
  if is_replayed then
    call('HSET', items, letter[1] .. 'r', cmsgpack.pack(letter[2]))
    call('RPUSH', replayed, letter[1] .. 'r')
  end
  call('XDEL', dead, place)
  return place
end
local function has_letters(cursor)  -- 1, 0, or -1 if it must look on; and where to look next time
  for _ = 1, 100 do
    local place, letter = next_letter(cursor)
    if not place or letter then return letter and 1 or 0, cursor end
    cursor = place
  end
  return -1, cursor
end
local function dismiss(consumer) call('XGROUP', 'DELCONSUMER', queue, group, consumer) end
local function before(a, b)
  local a1, a2 = a:match('(%d+)-(%d+)')
  local b1, b2 = b:match('(%d+)-(%d+)')
  if a1 ~= b1 then a2, b2 = a1, b1 end
  return #a2 < #b2 or (#a2 == #b2 and a2 < b2)
end
local function first_needed(info)
  local unread = '(' .. (info and info['last-delivered-id'] or '0-0')
  local pending = info and call('XPENDING', queue, info['name'])[2]
  return pending or (call('XRANGE', queue, unread, '+', 'COUNT', 1)[1] or {})[1]
end
local function tidy(retention)  -- returns the length of a stream that has no retention
  retention = tonumber(retention) or tonumber(call('GET', kept_for))
  if not retention then return call('XLEN', queue) end
  local floor = string.format('%d-0', math.max(now + 1 - retention, 0))
  for _, each in ipairs(call('XINFO', 'GROUPS', queue)) do
    local needed = first_needed(record(each))
    if needed and before(needed, floor) then floor = needed end
  end
  if call('XTRIM', queue, 'MINID', '~', floor, 'LIMIT', 200000) < 100000 then
    call('XTRIM', queue, 'MINID', floor)
  end
  return 0
end
local function oldest()
  local needed, replay = first_needed(own_group()), oldest_kept()
  needed = needed and tonumber(needed:match('^%d+'))
  return needed and math.min(needed, replay or needed) or replay
end
local function backlog()  -- a count, and the id after which the entries have yet to be counted
  local length, info, replays = call('XLEN', queue), own_group(), call('HLEN', items)
  if not info then return {length + replays} end
  -- Redis has no `lag` before version 7, and none after an entry has been deleted.
  if not info['lag'] then return {info['pending'] + replays, info['last-delivered-id']} end
  local unread = call('XRANGE', queue, '(' .. info['last-delivered-id'], '+', 'COUNT', 1)[1]
  return {math.min((unread and info['lag'] or 0) + info['pending'], length) + replays}
end
local function count_entries(after, last)  -- one page: how many, the last id, whether it is full
  local count, bytes = 0, 0
  while count < 1000 and bytes < MOST_BYTES do
    local entries = call('XRANGE', queue, '(' .. after, last, 'COUNT', count > 0 and CHUNK or 1)
    if #entries == 0 then return {count, after, 0} end
    for _, entry in ipairs(entries) do bytes = bytes + size(entry[2]) end
    count, after = count + #entries, entries[#entries][1]
  end
  return {count, after, 1}
end
"""
)

# A list's dead letters are a plain list of the values, which users and older workers also write to.
# So the id and the reason of each are kept apart, in `reasons`, where they are found by the value's
# digest. Those of equal values are in the order of their burial.
LIST = (
    _KEPT
    + """
local function prepare() end
local function fresh(count)
  local found = call('RPOP', queue, count) or {}
  local last = #found > 0 and call('INCRBY', serial, #found)
  for i, body in ipairs(found) do
    found[i] = {string.format('%d-%d', now, last - #found + i), body}
    keep(unpack(found[i]))
  end
  return found
end
local function position() return '' end
local function size(body) return #body end
local held_by, park, claim, remove, oldest = kept_by, park_kept, claim_kept, drop_kept, oldest_kept
local function owner(id) return call('HGET', owners, id) end
local function bury(id, body, reason)
  local length = redis.pcall('LPUSH', dead, body)
  if length == 1 then call('DEL', reasons) end  -- the others have been removed by hand
  if type(length) == 'number' then
    local moment = string.format('%010d%06d', clock[1], clock[2])
    call('ZADD', reasons, 0, table.concat({redis.sha1hex(body), moment, id, reason}, ' '))
  end
  return length
end
local function next_letter(cursor)  -- a place is how many letters there are from the oldest to it
  local place = (tonumber(cursor) or 0) + 1
  local body = call('LINDEX', dead, -place)
  if not body then return end
  local digest = redis.sha1hex(body)
  local range = {reasons, '[' .. digest, '(' .. digest .. '~'}
  local older = 0
  if call('ZLEXCOUNT', unpack(range)) > 1 then
    older = #call('LPOS', dead, body, 'RANK', -1, 'COUNT', 0, 'MAXLEN', place) - 1
  end
  local note = call('ZRANGEBYLEX', range[1], range[2], range[3], 'LIMIT', older, 1)[1]
  local id, reason = (note or ''):match('^%S+ %S+ (%S+) (.*)$')
  return tostring(place), {id or digest:sub(1, 16), body, reason or '', note}, #body
end
local function remove_letter(place, letter, is_replayed)
  if is_replayed then call('LPUSH', queue, letter[2]) end
  call('LREM', dead, -1, letter[2])
  if letter[4] then call('ZREM', reasons, letter[4]) end
  return tostring(place - 1)
end
local function has_letters() return math.min(call('LLEN', dead), 1), '' end
local function dismiss(consumer) end
local function tidy() return 0 end
local function backlog() return {call('LLEN', queue) + call('HLEN', items)} end
"""
)
