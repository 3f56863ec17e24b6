-- One shard of the refusal history. memory.rs does the same in memory, and history.rs writes the arguments.
--
-- Keys       a hash of each client's value by its id; a sorted set of the same ids by rank
-- Arguments  'read', then ids
--            'highest', then how many
--            'all'
--            'write', the time, when the replica last dropped a refusal, how long to keep a value, the most
--            clients, the most bytes, then for each update: id, the revision that it replaces, value, rank
-- Reply      to 'write', 1 or 0 for each update: whether it was written
--            to 'all', each field of the hash and its value
--            to the others, until when the shard is incomplete, then each value, or '' for none
--
-- Times and ranks are milliseconds. A value starts with its revision.

local call, unpack_list = redis.call, table.unpack or unpack
local values, ranks = KEYS[1], KEYS[2]
local REVISION_LENGTH = 8
-- The hash also has these two fields. No id is so short.
local BYTES, INCOMPLETE_UNTIL = 'bytes', 'incomplete'
-- More expired values than this are left for the next write, so that no script runs for long.
local MAX_EXPIRED = 64

local function read(ids)
  local reply = call('HMGET', values, INCOMPLETE_UNTIL, unpack_list(ids))
  for index = 1, #ids + 1 do reply[index] = reply[index] or '' end
  return reply
end

if ARGV[1] == 'all' then return call('HGETALL', values) end
if ARGV[1] == 'read' then return read({ unpack_list(ARGV, 2) }) end
if ARGV[1] == 'highest' then return read(call('ZREVRANGE', ranks, 0, string.format('%d', ARGV[2] - 1))) end

local now, dropped_at, kept = tonumber(ARGV[2]), tonumber(ARGV[3]), tonumber(ARGV[4])
local max_clients, max_bytes = tonumber(ARGV[5]), tonumber(ARGV[6])
local totals = call('HMGET', values, BYTES, INCOMPLETE_UNTIL)
local bytes = tonumber(totals[1] or 0)
local incomplete_until = math.max(tonumber(totals[2] or 0), dropped_at)

local written = {}
for index = 7, #ARGV, 4 do
  local id, replaces, value, rank = unpack_list(ARGV, index, index + 3)
  local current = call('HMGET', values, id)[1] or ''
  local is_unchanged = current:sub(1, REVISION_LENGTH) == replaces
  if is_unchanged then
    call('ZADD', ranks, rank, id)
    call('HSET', values, id, value)
    bytes = bytes + #value - #current
  end
  written[#written + 1] = is_unchanged and '1' or '0'
end

local clients, expired = call('ZCARD', ranks), 0
while clients > 0 do
  local lowest = call('ZRANGE', ranks, 0, 0, 'WITHSCORES')
  local id, rank = lowest[1], tonumber(lowest[2])
  local is_full = clients > max_clients or bytes > max_bytes
  if rank + kept < now and (is_full or expired < MAX_EXPIRED) then
    expired = expired + 1
  elseif is_full then
    incomplete_until = math.max(incomplete_until, math.min(rank, now))
  else
    break
  end
  bytes = bytes - #(call('HMGET', values, id)[1] or '')
  call('HDEL', values, id)
  call('ZREM', ranks, id)
  clients = clients - 1
end

-- Someone may have deleted the sorted set alone. No value could then be found to remove.
if clients == 0 then
  call('DEL', values)
  bytes = 0
end
call('HSET', values, BYTES, string.format('%d', bytes), INCOMPLETE_UNTIL, string.format('%d', incomplete_until))
call('PEXPIREAT', values, string.format('%d', now + kept))
call('PEXPIREAT', ranks, string.format('%d', now + kept))
return written
