-- For wrk: asks for each of a number of hosts in turn.
local requests, turn = {}, 0

function init(args)
  local target, count = args[1], tonumber(args[2])
  for number = 1, count do
    local host, path = target:gsub('#', number - 1):match('([^/]*)(.*)')
    requests[number] = wrk.format('GET', path, { Host = host })
  end
end

function request()
  turn = turn % #requests + 1
  return requests[turn]
end
