-- Runs each call on states that are loaded once, and saves them at the end.
local RESERVE, PREFETCH, STATUS, REFUND, CHARGE, APPLY_STATUS, PAUSE, RESET, REPORT, CHECK = 1, 2, 3, 4, 5, 6, 7, 8, 9, 10
local BLOCK = 11
local REFUSED, WAS_LOST, HAS_OTHER_POLICY, IS_MISSING, NEEDS_SERVER_MEMBER = 1, 2, 4, 8, 16
local SERVER_IS_NEXT = 2

local policies, encoded_policies = {}, ARGV[1]
while encoded_offset <= #encoded_policies do
  local kind, first, second, third, fourth
  kind, first, second, third, fourth, encoded_offset = unpack_struct('<Bdddd', encoded_policies, encoded_offset)
  local policy
  if kind == FIXED then
    -- Without a calendar, windows count from the epoch.
    policy = { kind = kind, count = first, period = second, zone = third, boundaries = { 0 }, algorithm = load_fixed() }
    for index = 1, fourth do
      policy.boundaries[index], encoded_offset = unpack_struct('<d', encoded_policies, encoded_offset)
    end
  elseif kind == WINDOW then
    policy = { kind = kind, count = first, period = second, algorithm = load_window() }
  elseif kind == SERVER then
    policy = { kind = kind, limit = first, remaining = second, reset_after = third, is_refilling = fourth == 1, algorithm = load_server() }
  else
    policy = { kind = kind, parts = first, interval = second, tolerance = third, queue_capacity = fourth, algorithm = load_bucket() }
  end
  policies[#policies + 1] = policy
end

local states = {}

local function open_state(key_index, legacy_index, policy)
  states[key_index] = states[key_index] or policy.algorithm.load_state(key_index, legacy_index, policy)
  return states[key_index]
end

-- The state of a rule's rate, which may be under another key than its own. keys.rs names them.
local function find_rate_state(key_index, legacy_index, policy, preferred_index, ...)
  local algorithm = policy.algorithm
  if preferred_index > 0 and (stored[preferred_index] or states[preferred_index] or policy.kind == WINDOW) then
    local preferred = open_state(preferred_index, 0, policy)
    if preferred.exists then
      return preferred
    end
  end
  local state = open_state(key_index, legacy_index, policy)
  for rank, source_index in ipairs({ ... }) do
    if source_index > 0 and not state.exists and not state.is_foreign then
      local source = open_state(source_index, 0, policy)
      if source.exists and algorithm.has_period(source, policy, rank == 1) then
        state = algorithm.copy_state(state, source)
        states[key_index] = state ~= source and state or nil
      end
    end
  end
  return state
end

-- A key of its own marks each report that has been applied, since it may be sent again.
local report_ttls, MAX_REPORT_TTL = {}, 600000000
local replies, reply_count, has_refunded = { '' }, 1, false
local member_states, member_permits, member_waits, member_flags = {}, {}, {}, {}
local calls, offset = ARGV[2], 1
local calls_length = #calls
-- The calls that are left are sent again, so that other clients do not wait for them.
while offset <= calls_length and scanned_count < MAX_SCANNED_COUNT do
  -- The members of one call: all are probed before any is charged.
  local member_count, wait, is_granted = 0, -MAX_WAIT, true
  local duration, lag, run_bytes, later_permits = 0, 0, 0, MAX_WAIT
  local operation, has_next, report_index
  repeat
    local has_options, key_index, policy_index, permits, debt_permits, debt_repaid_at, seen_at, state, must_exist
    operation, has_next, has_options, key_index, policy_index, permits, debt_permits, debt_repaid_at, seen_at, offset =
      unpack_struct('<BBBHHdddd', calls, offset)
    local policy, flags, own_wait = policies[policy_index], 0, 0
    local algorithm = policy.algorithm
    if has_options == 1 then
      local legacy_index, preferred_index, first_source, second_source, marker_index
      -- With `run_bytes`, this is the sum of the calls that follow, which are skipped if it is granted.
      duration, lag, run_bytes, must_exist, legacy_index, preferred_index, first_source, second_source, marker_index, offset =
        unpack_struct('<ddHBHHHHH', calls, offset)
      report_index = marker_index > 0 and marker_index or report_index
      state = find_rate_state(key_index, legacy_index, policy, preferred_index, first_source, second_source)
    else
      state = states[key_index] or algorithm.load_state(key_index, 0, policy)
      states[key_index] = state
    end
    if state.policy ~= policy or state.needs_conversion then
      -- A read, a refund or a block leaves the key under the policy that it has.
      state = algorithm.change_policy(state, policy, operation == STATUS or operation == REFUND or operation >= BLOCK, operation == STATUS)
      flags = (state.policy ~= policy or state.is_copy) and HAS_OTHER_POLICY or 0
    end
    if must_exist == 1 and not state.exists and not state.is_foreign then
      flags, is_granted = flags + IS_MISSING, false
    elseif debt_repaid_at > now and (state.expires_at < debt_repaid_at or state.created_at > seen_at or policy.kind == FIXED) then
      -- The server may have lost a debt that the caller has seen, since an expiry never moves back.
      if flags == 0 and not state.is_foreign and not (state.created_at > seen_at and state.created_at % 1 > 0)
        and algorithm.restore_debt(state, debt_permits, debt_repaid_at, seen_at) then
        state.exists, state.is_dirty, flags = true, true, WAS_LOST
      end
    end
    local paused_until = state.paused_until
    if paused_until > 0 and paused_until % 1 > 0 and operation <= STATUS and has_next ~= SERVER_IS_NEXT then
      flags, is_granted = flags + NEEDS_SERVER_MEMBER, false
    end
    local granted, due, granted_at, receipt
    if operation >= REFUND then
      granted, due, granted_at, receipt, offset = unpack_struct('<dddd', calls, offset)
    end
    if state.is_foreign or flags >= IS_MISSING then
      is_granted = false
    elseif operation <= PREFETCH then
      if lag < 0 then
        wait, lag = max(wait, -lag), 0
      end
      local is_admitted
      own_wait, is_admitted = algorithm.get_wait(state, permits, lag)
      wait = own_wait > wait and own_wait or wait
      if paused_until > 0 then
        wait = max(wait, floor(paused_until) - now)
      end
      is_granted = is_granted and is_admitted
    elseif operation == REFUND then
      if record_index > 0 and not has_refunded then
        -- A script that fails keeps its writes, and a refund must not be repeated.
        has_refunded = call('SET', KEYS[record_index], pack('<d', sequence), 'PX', format('%d', record_ttl))
      end
      if state.exists and granted_at >= state.created_at then
        -- The caller has decoded the receipt under its own policy.
        algorithm.refund_charge(state, permits, granted, due, granted_at, state.policy == policy and receipt or math.huge)
        state.is_dirty = true
      end
    elseif operation == CHARGE then
      -- Only a reset leaves a fraction in `created_at`.
      if granted_at >= state.created_at or state.created_at % 1 == 0 then
        algorithm.add_charge(state, permits, granted > 0 and due or 0, granted_at)
        state.exists, state.is_dirty = true, true
      end
    elseif operation == APPLY_STATUS then
      if granted_at < state.created_at and state.created_at % 1 > 0 then
        is_granted = false
      elseif has_next > 0 then
        later_permits = min(later_permits, algorithm.count_later_permits(state, granted, due, receipt))
      elseif is_granted then
        algorithm.apply_status(state, policy, granted, granted_at, later_permits)
        algorithm.mark_follower(member_states[member_count], state.expires_at)
      end
    elseif operation == PAUSE or operation == REPORT and not stored[report_index] then
      if duration > 0 then
        extend_pause(state, now + duration)
      end
      if permits > 0 then
        algorithm.add_debt(state, permits, now + due)
        state.report_index = report_index
        report_ttls[report_index or 0] = max(report_ttls[report_index or 0] or 0, min(due, MAX_REPORT_TTL))
      end
      state.exists, state.is_dirty = true, true
    elseif operation >= BLOCK then
      if operation == BLOCK or paused_until <= now then
        extend_pause(state, now + duration)
        state.exists, state.is_dirty = true, true
      end
    elseif operation == RESET and state.exists then
      algorithm.reset_state(state)
      state.paused_until, state.created_at, state.is_dirty = 0, now + 0.5, true
    elseif operation == CHECK then
      algorithm.add_charge(state, 1, 0)
      state.exists, state.is_dirty = true, true
      if policy.kind == WINDOW then
        algorithm.check_commands(state)
      end
    end
    member_count = member_count + 1
    member_states[member_count], member_permits[member_count] = state, permits
    member_waits[member_count], member_flags[member_count] = own_wait, flags
  until has_next == 0

  if is_granted and operation <= PREFETCH then
    is_granted = wait <= (operation == RESERVE and duration or 0)
    offset = is_granted and offset + run_bytes or offset
  end
  for index = 1, member_count do
    local state, own_wait, flags, receipt = member_states[index], member_waits[index], member_flags[index], 0
    local algorithm = state.policy.algorithm
    if not is_granted then
      flags = flags + REFUSED
    elseif operation <= PREFETCH then
      receipt = algorithm.add_reservation(state, member_permits[index], wait, own_wait, lag, operation == PREFETCH and duration)
      own_wait, state.exists, state.is_dirty = wait, true, true
    end
    local remaining, reset_after = algorithm.get_status(state)
    reply_count = reply_count + 1
    replies[reply_count] = pack('<Bddddd', flags, own_wait, remaining, reset_after, state.paused_until - now, receipt)
  end
end

replies[1] = pack('<dI4', now, reply_count - 1)
for key_index, state in pairs(states) do
  if state.is_dirty and not state.is_foreign then
    state.policy.algorithm.save_state(state)
  end
  if state.is_foreign then
    -- A key of another type shows only when it is written, and then its report has not been applied.
    report_ttls[state.report_index or 0] = nil
    reply_count = reply_count + 1
    replies[reply_count] = pack('<H', key_index)
  end
end

for key_index, ttl in pairs(report_ttls) do
  if key_index > 0 then
    call('SET', KEYS[key_index], '', 'PX', format_ttl(now + ttl))
  end
end

local reply = table.concat(replies)
if record_index > 0 then
  call('SET', KEYS[record_index], pack('<d', sequence) .. reply, 'PX', format('%d', record_ttl))
end
return reply
