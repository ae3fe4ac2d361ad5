-- For wrk: asks for each of a number of hosts in turn.
local requests, turn = {}, 0

function init(args)
  local target, count = args[1], tonumber(args[2])
  local body = args[3] ~= '0' and ('.'):rep(tonumber(args[3]) - 1) .. '!' or nil
  for number = 1, count do
    local host, path = target:gsub('#', number - 1):match('([^/]*)(.*)')
    requests[number] = wrk.format(body and 'POST' or 'GET', path, { Host = host }, body)
  end
end

function request()
  turn = turn % #requests + 1
  return requests[turn]
end
