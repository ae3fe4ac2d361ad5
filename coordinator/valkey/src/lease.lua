-- Reads or changes an actor's lease in one atomic step. lib.rs runs this script, and
-- docs/architecture.md describes the stored format. Tokens stay strings, because cjson and tostring
-- round large numbers.
local key = KEYS[1]
local server, operation = ARGV[1], ARGV[3]
local prefix = string.sub(key, 1, -#'lease' - 1)
local LONGEST_TTL_MS = 10000

-- A value that is not a lease is treated as a lease whose holder is unknown, and left to expire.
local raw = redis.pcall('GET', key)
if type(raw) == 'table' then
  if not string.find(raw.err, 'WRONGTYPE') then return raw end
  raw = ''
end
local lease
if raw then
  local is_json, value = pcall(cjson.decode, raw)
  lease = is_json and type(value) == 'table' and type(value.owner) == 'string' and value or {}
end

local function micros()
  local time = redis.call('TIME')
  return time[1] * 1000000 + time[2]
end

-- Returns whether the lease's holder is subscribed to its presence channel on this server.
local function is_present()
  return redis.call('PUBSUB', 'SHARDNUMSUB', prefix .. 'presence:' .. lease.owner)[2] > 0
end

-- Returns whether the lease's holder is known to have gone. After a failover every live holder
-- looks absent, so absence counts only on the server where the holder was last seen.
local function is_absent()
  return server ~= '' and lease.server == server and not is_present()
end

local function save(ttl_ms)
  lease.version = lease.version + 1
  lease.server = is_present() and server or ''
  redis.call('SET', key, cjson.encode(lease), 'PX', ttl_ms)
end

local function publish(notice)
  redis.call('SPUBLISH', prefix .. 'notices', notice)
end

if operation == 'read' then
  if not lease then return false end
  local left = redis.call('PTTL', key)
  if left < 0 then
    redis.call('PEXPIRE', key, LONGEST_TTL_MS)
    left = LONGEST_TTL_MS
  end
  return { raw, left, is_absent() and 1 or 0, math.floor(micros() / 1000) }
end

if operation == 'reclaim' then
  if not (lease and raw == ARGV[4] and is_absent()) then return 0 end
  redis.call('DEL', key)
  publish('released')
  return 1
end

local owner, ttl_ms, argument = ARGV[4], ARGV[5], ARGV[6]

if operation == 'acquire' and (not lease or (raw == ARGV[7] and is_absent())) then
  lease = {
    owner = owner,
    node = argument,
    token = lease and lease.token or '0',
    since_ms = math.floor(micros() / 1000),
    attempts = 0,
    obstacle = 'resume_in_progress',
    version = 0,
    purpose = ARGV[8] ~= '' and ARGV[8] or nil,
  }
end

if not lease or lease.owner ~= owner then return 0 end

if operation == 'release' then
  redis.call('DEL', key)
  publish(argument)
  return 1
end

if operation == 'attempt' then
  local token = math.max(micros(), tonumber(lease.token) + 1, tonumber(argument) + 1)
  lease.token = string.format('%.0f', token)
  lease.attempts = lease.attempts + 1
  save(ttl_ms)
  return lease.token
end

if operation == 'renew' and lease.obstacle ~= argument then
  lease.obstacle = argument
  publish(argument)
end
save(ttl_ms)
return 1
