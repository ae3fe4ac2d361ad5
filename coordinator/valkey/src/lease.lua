-- Reads or changes an actor's lease in one atomic step. lib.rs runs this script, and
-- docs/architecture.md describes the stored format. Tokens stay strings, because cjson and tostring
-- round large numbers.
local key = KEYS[1]
local server, store_age_ms, operation = ARGV[1], tonumber(ARGV[2]), ARGV[3]
local prefix = string.sub(key, 1, -#'lease' - 1)
local LONGEST_TTL_MS = 10000
-- This repeats LEASE_END_REMEMBERED_FOR in timing.rs.
local END_REMEMBERED_MS = 1000
-- This key shows that the lease was given up a moment ago. It is not in KEYS, because a cluster would
-- then refuse the whole script while the slot moves. An error on it only costs the shortcut.
local ended_key = prefix .. 'ended'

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

local function give_up(notice)
  redis.call('DEL', key)
  redis.pcall('SET', ended_key, '', 'PX', END_REMEMBERED_MS)
  publish(notice)
end

local function begin_attempt(floor)
  local token = math.max(micros(), tonumber(lease.token) + 1, tonumber(floor) + 1)
  lease.token = string.format('%.0f', token)
  lease.attempts = lease.attempts + 1
  return lease.token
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
  give_up('released')
  return 1
end

local owner, ttl_ms, argument = ARGV[4], ARGV[5], ARGV[6]

local is_free = not lease
if (operation == 'begin' and is_free)
  or (operation == 'acquire' and (is_free or (raw == ARGV[7] and is_absent()))) then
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
  give_up(argument)
  return 1
end

local token
if operation == 'attempt' then
  token = begin_attempt(argument)
elseif operation == 'begin' then
  local has_long_been_free = is_free and store_age_ms >= END_REMEMBERED_MS
    and redis.pcall('GET', ended_key) == false
  token = has_long_been_free and begin_attempt(ARGV[7])
elseif operation == 'renew' and lease.obstacle ~= argument then
  lease.obstacle = argument
  publish(argument)
end
save(ttl_ms)
return token or 1
