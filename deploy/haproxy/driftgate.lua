-- Two HAProxy actions. `driftgate_check URL` asks Driftgate about a request and answers it if it is
-- refused; otherwise it sets `txn.driftgate` to `allowed` or `down`. `driftgate_headers` puts the
-- quota headers on the application's response.

---@alias Headers table<string, table<integer, string>> Values by lower-case name, numbered from 0.

---@class Answer
---@field status integer?
---@field headers Headers?
---@field body string?

local TIMEOUT_MS = 10000

-- These describe one message or connection, so they are not copied to another.
---@type table<string, boolean>
local NOT_COPIED = {
    ["connection"] = true,
    ["content-length"] = true,
    ["expect"] = true,
    ["host"] = true,
    ["te"] = true,
    ["transfer-encoding"] = true,
    ["upgrade"] = true,
}

---@param headers Headers
---@param visit fun(name: string, value: string)
local function each_header(headers, visit)
    for name, values in pairs(headers) do
        if not NOT_COPIED[name] then
            for index = 0, #values do
                visit(name, values[index])
            end
        end
    end
end

---@param txn table
---@return table<string, string[]>
local function describe_request(txn)
    ---@type table<string, string[]>
    local headers = {}
    ---@param name string
    ---@param value string
    local function append(name, value)
        headers[name] = headers[name] or {}
        table.insert(headers[name], value)
    end
    each_header(txn.http:req_get_headers(), append)
    append("x-forwarded-for", txn.sf:src())
    headers["x-forwarded-method"] = { txn.sf:method() }
    headers["x-forwarded-host"] = { txn.sf:req_fhdr("host") }
    headers["x-forwarded-uri"] = { txn.f:pathq() or "/" }
    headers["x-forwarded-content-length"] = { txn.sf:req_fhdr("content-length") }
    headers["driftgate-token"] = { txn:get_var("txn.driftgate_token") or "" }
    return headers
end

---@param txn table
---@param url string
local function check(txn, url)
    ---@type Answer
    local answer = core.httpclient():get({ url = url, headers = describe_request(txn), timeout = TIMEOUT_MS })
    local headers = answer.headers or {}
    -- HAProxy makes up a 5xx of its own when Driftgate is down, and only that has no date.
    if not headers["date"] then
        return txn:set_var("txn.driftgate", "down")
    end

    if answer.status >= 300 then
        local reply = txn:reply({ status = answer.status, body = answer.body })
        each_header(headers, function(name, value)
            reply:add_header(name, value)
        end)
        return txn:done(reply)
    end

    local stamp = headers["driftgate-stamp"]
    if stamp then
        txn.http:req_set_header("driftgate-stamp", stamp[0])
    end
    headers["driftgate-stamp"], headers["date"] = nil, nil
    txn:set_priv(headers)
    txn:set_var("txn.driftgate", "allowed")
end

---@param txn table
local function add_quota_headers(txn)
    each_header(txn:get_priv() or {}, function(name, value)
        txn.http:res_set_header(name, value)
    end)
end

core.register_action("driftgate_check", { "http-req" }, check, 1)
core.register_action("driftgate_headers", { "http-res" }, add_quota_headers)
