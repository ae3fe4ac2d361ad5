-- Every change to an awake actor's record. It keeps the same rules as the core's sleep/rules.rs,
-- and docs/architecture.md describes the stored format.
local key, lease_key = KEYS[1], KEYS[2]
local intact_for, change = tonumber(ARGV[2]), cjson.decode(ARGV[3])
local name = change.change
local QUIET, LEAST_REACH, LONGEST_LIFE, UNREPORTED_USE = 2500, 2000, 30000, 3600000
local KEPT_FOR_MS = 7 * 86400000

local time = redis.call('TIME')
local now = time[1] * 1000 + math.floor(time[2] / 1000)

-- Something else under the key counts as nothing.
local function read(from)
  local raw = redis.pcall('GET', from)
  if type(raw) == 'table' and not string.find(raw.err, 'WRONGTYPE') then
    error(raw)
  end
  local is_json, value = pcall(cjson.decode, raw)
  return is_json and type(value) == 'table' and value or nil, raw ~= false
end

local function given(value)
  if value ~= cjson.null then return value end
end

local function new_record()
  return {
    created_at = now, phase = 'awake', used_at = now, routes_until = 0, adopted_until = 0,
    unreported_until = 0, token = '0', retry_at = 0, failures = 0,
  }
end

local record = read(key)
for field, example in pairs(new_record()) do
  if record and type(record[field]) ~= type(example) then
    record = nil
  end
end
for field, value in pairs(record or {}) do
  record[field] = given(value)
end
local lease, is_leased = read(lease_key)
local owner = lease and lease.owner

if change.seen then
  if not record then
    record = new_record()
    record.adopted_until = now + change.seen.promise
    if intact_for < change.seen.longest_stop then
      record.unconfirmed_until = now + change.seen.longest_stop - intact_for
    end
  end
  record.idle = given(change.seen.idle) or record.idle
elseif name == 'resume' or (name == 'still_stopping' and change.owner == owner) then
  record = record or new_record()
end

local has_dead_drain = record and record.drain and record.drain.owner ~= owner
if has_dead_drain then
  record.drain = nil
end

local function note_use()
  record.used_at = now
  if record.drain and record.drain.kind == 'idle' then
    record.drain = nil
  end
end

-- Tokens are compared as text, since a number here has only 53 bits.
local function has_newer_token()
  local new, old = change.token, record.token
  return #new > #old or (#new == #old and new > old)
end

local rules = {}

function rules.read() end

function rules.touch()
  if record.stopping_since then return false end
  if change.usage == 'unreported' then
    record.unreported_until = now + UNREPORTED_USE
  end
  local idle = record.idle or change.default_idle
  if idle == 0 then
    idle = math.huge
  end
  local life = math.min(change.seen.promise, math.floor(idle / 4), LONGEST_LIFE)
  local reach = now + math.max(life, LEAST_REACH)
  if change.usage == 'passive' then
    reach = math.min(reach, record.used_at + idle)
  elseif not record.drain or record.drain.kind == 'idle' then
    note_use()
  end
  if not record.drain then
    record.routes_until = math.max(record.routes_until, reach)
  end
end

function rules.report()
  note_use()
  record.phase = 'awake'
end

function rules.seen()
  if record.phase ~= 'awake' and not record.stopping_since then
    note_use()
  end
  record.phase = 'awake'
end

function rules.resume()
  if not record.stopping_since then
    note_use()
  end
  if now >= (record.unconfirmed_until or 0) then
    record.adopted_until = 0
  end
  record.phase = 'waking'
  if has_newer_token() then
    record.token = change.token
  end
end

function rules.drain()
  if change.owner ~= owner or (change.kind == 'idle' and change.used_at ~= record.used_at) then
    return false
  end
  if change.kind == 'forced' then
    record.routes_until = math.max(record.routes_until, record.adopted_until)
  end
  record.drain = { owner = owner, kind = change.kind, since = now }
end

function rules.commit()
  local drain = record.drain
  if change.owner ~= owner or not drain then return false end
  local used_at = drain.kind == 'abrupt' and 0 or math.max(record.used_at, record.unreported_until)
  if now < math.max(drain.since, record.routes_until, used_at) + QUIET then return false end
  record.drain, record.stopping_since, record.token = nil, now, change.token
end

function rules.still_stopping()
  if change.owner ~= owner or not has_newer_token() then
    return false
  end
  record.drain, record.stopping_since, record.token = nil, now, change.token
end

-- These are about one call, and count only if it is still the last.
local outcomes = {}

function outcomes.resumed()
  if record.stopping_since or record.unconfirmed_until then
    record.stopping_since, record.unconfirmed_until = nil, nil
    record.created_at, record.used_at = now, now
  end
end

function outcomes.wake_failed()
  record.phase = 'failed'
end

function outcomes.put_off()
  if change.is_running then
    record.stopping_since = nil
  end
  record.retry_at, record.failures, record.problem = now + change.time, change.failures, change.problem
end

function outcomes.forget()
  record = nil
  redis.call('DEL', key)
end

local rule = record and (rules[name] or (change.token == record.token and outcomes[name]))
local applied = rule and rule() ~= false
local json = record and cjson.encode(record) or false
if record and (name ~= 'read' or has_dead_drain) then
  redis.call('SET', key, json, 'PX', KEPT_FOR_MS)
end

local notices = string.sub(lease_key, 1, -#'lease' - 1) .. 'notices'
local followers = is_leased and redis.call('PUBSUB', 'SHARDNUMSUB', notices)[2] or 0
return { applied and 1 or 0, now, json, is_leased and 1 or 0, followers }
