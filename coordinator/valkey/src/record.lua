-- Reads or changes an awake actor's record in one atomic step. records.rs runs this script. It
-- keeps the same rules as the core's record/rules.rs, and docs/architecture.md describes the stored
-- format.
local key, lease_key, dismissal_key = KEYS[1], KEYS[2], KEYS[3]
local intact_for, change = tonumber(ARGV[2]), cjson.decode(ARGV[3])
local name = change.change
-- These times, in milliseconds, are copied from proto/src/timing.rs. A test that compares the two
-- sets of rules keeps them equal.
local QUIET, SHORTEST_ROUTE_USE, LONGEST_ROUTE_LIFE = 2500, 2000, 30000
local KEPT_FOR_MS, DISMISSAL_KEPT_FOR_MS = 7 * 86400000, 366 * 86400000

local time = redis.call('TIME')
local now = time[1] * 1000 + math.floor(time[2] / 1000)

-- Returns the JSON object under a key, or nil for any other value, and whether the key exists.
local function read(from)
  local raw = redis.pcall('GET', from)
  if type(raw) == 'table' and not string.find(raw.err, 'WRONGTYPE') then
    error(raw)
  end
  local is_json, value = pcall(cjson.decode, raw)
  return is_json and type(value) == 'table' and value or nil, raw ~= false
end

-- Returns the value, with JSON's null turned into nil.
local function given(value)
  if value ~= cjson.null then return value end
end

local function new_record()
  return {
    created_at = now, phase = 'awake', used_at = now, routes_until = 0, adopted_until = 0,
    token = '0', retry_at = 0, failures = 0,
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

local function is_brief()
  return record ~= nil and record.brief_since == record.used_at
end

local was_asleep, was_brief = not record or record.stopping_since ~= nil, is_brief()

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

-- Returns whether the change's token is above the record's. Tokens are compared as text, since a
-- Lua number has only 53 bits.
local function has_newer_token()
  local new, old = change.token, record.token
  return #new > #old or (#new == #old and new > old)
end

-- Each rule handles the change with its name, and returns false if the change does not apply.
local rules = {}

function rules.read() end

function rules.touch()
  if record.stopping_since then return false end
  local idle = record.idle or change.default_idle
  if idle == 0 then
    idle = math.huge
  end
  local life = math.min(change.seen.promise, math.floor(idle / 4), LONGEST_ROUTE_LIFE)
  local reach = now + math.max(life, SHORTEST_ROUTE_USE)
  if change.usage == 'passive' then
    reach = math.min(reach, record.used_at + (was_brief and 0 or idle))
  elseif not record.drain or record.drain.kind == 'idle' then
    note_use()
    record.brief_since = nil
  end
  if not record.drain then
    record.routes_until = math.max(record.routes_until, reach)
  end
end

function rules.report()
  note_use()
  record.phase, record.brief_since = 'awake', nil
end

function rules.tunnels()
  record.websocket_at = change.websocket and now or record.websocket_at
  record.tcp_at = change.tcp and now or record.tcp_at
end

function rules.seen()
  if record.phase == 'waking' or (record.phase == 'failed' and not record.stopping_since) then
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
  -- The stored name of `DrainKind::Requested` is `forced`.
  if change.kind == 'forced' then
    record.routes_until = math.max(record.routes_until, record.adopted_until)
  end
  record.drain = { owner = owner, kind = change.kind, since = now }
end

function rules.commit()
  local drain = record.drain
  if change.owner ~= owner or not drain then return false end
  local used_at = drain.kind == 'abrupt' and 0 or record.used_at
  local is_quiet = now >= math.max(drain.since, record.routes_until, used_at) + QUIET
  if not (is_quiet or change.is_released) then return false end
  record.drain, record.stopping_since, record.token = nil, now, change.token
end

function rules.still_stopping()
  if change.owner ~= owner or not has_newer_token() then
    return false
  end
  record.drain, record.stopping_since, record.token = nil, now, change.token
end

-- Each outcome reports how one call to the backend ended. It applies only if its token shows that
-- no later call has been made.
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

-- The steps of a wake move `used_at`, and must not make a brief wake look like use.
if applied and (name == 'resume' or name == 'resumed' or name == 'seen') then
  local stays_brief = was_brief
  if name == 'resume' then
    stays_brief = change.is_brief and (was_asleep or was_brief)
  end
  record.brief_since = stays_brief and record.used_at or nil
end

if name == 'dismiss' and was_asleep then
  applied = true
  redis.call('SET', dismissal_key, string.format('%d', change.window), 'PX', DISMISSAL_KEPT_FOR_MS)
elseif (name == 'resume' or name == 'seen') and not record.stopping_since and not is_brief() then
  redis.call('DEL', dismissal_key)
end
local dismissed = tonumber(redis.pcall('GET', dismissal_key))

if record then
  -- The previous release treats a record that lacks this field as no record. The field can be
  -- dropped in the next release.
  record.unreported_until = record.unreported_until or 0
end
local json = record and cjson.encode(record) or false
if record and (name ~= 'read' or has_dead_drain) then
  redis.call('SET', key, json, 'PX', KEPT_FOR_MS)
end

local notices = string.sub(lease_key, 1, -#'lease' - 1) .. 'notices'
local followers = is_leased and redis.call('PUBSUB', 'SHARDNUMSUB', notices)[2] or 0
return { applied and 1 or 0, now, json, dismissed or false, is_leased and 1 or 0, followers }
