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
local function pass_kept(id, consumer)
  local body, holder = call('HGET', items, id), call('HGET', owners, id)
  if holder then call('SREM', holding(holder), id) end
  if body and consumer ~= WAITING then
    call('HSET', owners, id, consumer)
    call('SADD', holding(consumer), id)
  else call('HDEL', owners, id) end
  return body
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
local function fresh(count)
  local again = call('LPOP', replayed, count)
  if again then
    for i, id in ipairs(again) do
      local body = pass_kept(id, me)
      again[i] = {id, body and cmsgpack.unpack(body) or {}}
    end
    return again
  end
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
local function position() return own_group()['last-delivered-id'] end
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
local function hand(id, consumer)
  if is_replay(id) then
    local body = pass_kept(id, consumer)
    return body and cmsgpack.unpack(body)
  end
  local entry = redis.pcall('XCLAIM', queue, group, consumer, 0, id)[1]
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
local function letters(cursor, limit, revive)
  local found, last = {}, false
  local from = cursor == '' and '-' or '(' .. cursor
  for _, entry in ipairs(call('XRANGE', dead, from, '+', 'COUNT', limit)) do
    local fields, body = entry[2], {}
    last = entry[1]
    if fields[4] == group then
      for i = 7, #fields do body[i - 6] = fields[i] end
      if body[1] == 'aproc:packed' then body = cmsgpack.unpack(body[2]) end
      if revive then
        call('HSET', items, fields[2] .. 'r', cmsgpack.pack(body))
        call('RPUSH', replayed, fields[2] .. 'r')
        call('XDEL', dead, last)
      end
      found[#found + 1] = revive and 1 or {fields[2], body, fields[6]}
    end
  end
  return {last or '', found}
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
local function backlog()
  local length, info = call('XLEN', queue), own_group()
  if info then
    local last = info['last-delivered-id']
    local unread = call('XRANGE', queue, '(' .. last, '+', 'COUNT', 1)[1]
    length = math.min((unread and (info['lag'] or length) or 0) + info['pending'], length)
  end
  return length + call('HLEN', items)
end
"""
)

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
local held_by, hand, remove, oldest = kept_by, pass_kept, drop_kept, oldest_kept
local function owner(id) return call('HGET', owners, id) end
local function bury(id, body, reason) return redis.pcall('LPUSH', dead, body) end
local function letters(cursor, limit, revive)
  local found, from = {}, tonumber(cursor) or 0
  if revive then
    while #found < limit and call('LMOVE', dead, queue, 'RIGHT', 'LEFT') do
      found[#found + 1] = 1
    end
  else
    local bodies = call('LRANGE', dead, -from - limit, -from - 1)
    for i = #bodies, 1, -1 do found[#found + 1] = {'', bodies[i], ''} end
  end
  return {#found == limit and tostring(from + limit) or '', found}
end
local function dismiss(consumer) end
local function tidy() return 0 end
local function backlog() return call('LLEN', queue) + call('HLEN', items) end
"""
)
