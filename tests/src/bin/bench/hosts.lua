-- For wrk: asks for each of a number of hosts in turn, and ends with one line of totals.
-- selene: allow(undefined_variable)
local format = wrk.format
local requests, turn = {}, 0

-- selene: allow(unused_variable, unscoped_variables)
function init(args)
  for number = 1, tonumber(args[2]) do
    requests[number] = format('GET', '/', { Host = 'n' .. (number - 1) .. '.' .. args[1] .. '.localhost' })
  end
end

-- selene: allow(unused_variable, unscoped_variables)
function request()
  turn = turn % #requests + 1
  return requests[turn]
end

-- selene: allow(unused_variable, unscoped_variables)
function done(summary)
  local failed = 0
  for _, count in pairs(summary.errors) do
    failed = failed + count
  end
  print(string.format('%d %d %d', summary.requests, summary.duration, failed))
end
