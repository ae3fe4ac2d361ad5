-- For wrk: asks for each of a number of hosts in turn.
local requests, turn = {}, 0

function init(args)
  local space, count = args[1], tonumber(args[2])
  for number = 1, count do
    local host = string.format('n%d.%s.localhost', number - 1, space)
    requests[number] = wrk.format('GET', '/', { Host = host })
  end
end

function request()
  turn = turn % #requests + 1
  return requests[turn]
end
