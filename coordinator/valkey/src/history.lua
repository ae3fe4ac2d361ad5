-- Adds a line to an actor's history, or returns the history if no line is given. The history has
-- one JSON object on each line, oldest first. records.rs runs this script.
local key, line, most, ttl_ms = KEYS[1], ARGV[3], tonumber(ARGV[4]), ARGV[5]

local raw = redis.pcall('GET', key)
if type(raw) == 'table' and not string.find(raw.err, 'WRONGTYPE') then return raw end
local lines = {}
for each in string.gmatch(type(raw) == 'string' and raw or '', '[^\n]+') do
  table.insert(lines, each)
end
if not line then return lines end

table.insert(lines, line)
redis.call('SET', key, table.concat(lines, '\n', math.max(1, #lines - most + 1)), 'PX', ttl_ms)
return 1
