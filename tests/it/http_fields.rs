//! Request fields in keys and conditions, routes, and the forms of the config file.

use atomic_limiter::http::{Attributes, Config, Key, RateLimitLayer, Rule};
use atomic_limiter::{ManualClock, Rate, TokenBucket};

use crate::http::{create_layer, create_request, send_request};

/// `text` is a request line, then any headers after ` | `. A name that starts with `@` is an attribute's.
pub fn parse_request(text: &str) -> http::Request<()> {
    let mut parts = text.split(" | ");
    let (line, pairs) = (parts.next().unwrap(), parts.map(|part| part.split_once(": ").unwrap()));
    let (attributes, headers): (Vec<_>, Vec<_>) =
        pairs.partition(|(name, _)| name.starts_with('@'));
    let peer =
        headers.iter().find(|(name, _)| *name == "peer").map_or("192.0.2.1", |(_, peer)| peer);
    let mut request = create_request(line, if peer == "none" { "0.0.0.0" } else { peer }, &headers);
    if peer == "none" {
        request.extensions_mut().clear();
    }
    let attributes =
        attributes.into_iter().map(|(name, value)| (name[1..].to_owned(), value.to_owned()));
    request.extensions_mut().insert(attributes.collect::<Attributes>());
    request
}

#[track_caller]
pub fn check_statuses(layer: &RateLimitLayer, cases: &[(u16, &str)]) {
    for (expected, request) in cases {
        assert_eq!(send_request(layer, parse_request(request)).status(), *expected, "{request}");
    }
}

fn create_hourly(settings: &str) -> RateLimitLayer {
    create_layer(&format!("rule=[{{ rate='1/h', {settings} }}]")).0
}

/// `first` uses its key up. The `same` requests have that key, and each of the `others` a new one.
#[track_caller]
fn check_key(settings: &str, first: &str, same: &[&str], others: &[&str]) {
    let layer = create_hourly(settings);
    check_statuses(&layer, &[(200, first)]);
    same.iter().for_each(|request| check_statuses(&layer, &[(429, request)]));
    others.iter().for_each(|request| check_statuses(&layer, &[(200, request), (429, request)]));
}

#[test]
fn each_combination_of_repeated_fields_is_charged_once() {
    check_key(
        "path='/**', key=['query:a', 'query:b']",
        "GET /?a=1&a=2&a=1&b=1&b=3&b=4",
        &[
            "GET /?a=1&b=1",
            "GET /?a=1&b=3",
            "GET /?a=1&b=4",
            "GET /?a=2&b=1",
            "GET /?a=2&b=3",
            "GET /?a=2&b=4",
        ],
        &["GET /?a=3&b=1", "GET /?a=1&b=2"],
    );
}

#[test]
fn capture_is_decoded_once() {
    check_key(
        "path='/o/{org}', key='path:org'",
        "GET /o/%2561b",
        &["GET /%6f/%2561%62"],
        &["GET /o/ab"],
    );
}

#[test]
fn condition_is_met_by_any_value_or_item() {
    for (condition, request) in [
        ("match_headers={plan='free'}", "GET / | plan: pro, FREE"),
        ("match={'query:q'='été'}", "GET /?q=%C3%89T%C3%89"),
        ("match_absent='query:token'", "GET /?token=&token=x"),
    ] {
        let layer = create_hourly(&format!("path='/**', {condition}"));
        check_statuses(
            &layer,
            &[(200, request), (429, request), (200, "GET /?token=x | plan: freely")],
        );
    }
}

#[test]
fn spelling_gives_no_new_key() {
    for key in ["host", "Header:Host"] {
        check_key(
            &format!("path='/**', key='{key}'"),
            "GET / | host: api.example",
            &[
                "GET / | host: API.example.:443",
                "GET https://u@api.example:8/",
                "GET http://other/ | host: api.example",
            ],
            &["GET / | host: www.example", "GET / | host: [::1]:80"],
        );
    }
    check_key(
        "path='/**', key='query:user'",
        "GET /?user=a+b",
        &[
            "GET /?us%65r=a%20%62",
            "GET /?user=new&user=a+b",
            "GET /?user=a+b&user=new",
            "GET /?x=1&USER=+a+b&user=",
        ],
        &["GET /?user=A+b", "GET /?user=new", "GET /?user="],
    );
    check_key(
        "path='/**', key='cookie:id'",
        "GET / | cookie: id=ab",
        &[
            "GET / | cookie: x=1;id=\"a%62\"",
            "GET / | cookie: id=new | cookie: id=ab",
            "GET / | cookie: é=é; junk; id = ab",
        ],
        &["GET / | cookie: id=new", "GET / | cookie: xid=ab"],
    );
    check_key(
        "path='/**', key='header:k'",
        "GET / | k: a",
        &["GET / | k: new | k: a"],
        &["GET / | k: new"],
    );
    check_key(
        "path=['/orgs/{org}/**', '/**/by/{org}.json', '/v{org:[a-z]+}'], key='path:org'",
        "GET /orgs/acme/a",
        &[
            "GET /orgs/%61cme",
            "GET /orgs/acme;v=2/a",
            "GET /orgs/x/../acme/a",
            "GET //orgs//acme/",
            "GET /x/y/by/acme%2Ejson",
            "GET /vacme",
        ],
        &["GET /orgs/Acme/a", "GET /by/other.json"],
    );
    check_key(
        "path='/files/{*rest}', key='path:rest'",
        "GET /files/a/b",
        &["GET /files/a%2Fb", "GET /files/a//b/"],
        &["GET /files/a/c"],
    );
}

#[test]
fn joined_fields_stay_apart() {
    check_key(
        "path=['/{org}/a', 'POST /search'], key=['attribute:user', 'path:org', 'ip']",
        "GET /b/a | @user: a|",
        &["GET /%62/a | @User: a|"],
        &[
            "GET /%7Cb/a | @user: a",
            "GET /b/a | @user: a%7C",
            "GET /b/a | @user: a| | peer: 192.0.2.2",
            "POST /search | @user: a|",
            "GET /b/a",
        ],
    );
    let layer = create_hourly(
        "path='/**', key=['query:a', 'host'], overrides={ 'x%7Cy | API.example'='2/h' }",
    );
    let request = "GET /?a=x%7Cy | host: api.example";
    check_statuses(&layer, &[(200, request), (200, request), (429, request)]);
    let repeated: String = (0..17).map(|value| format!("a={value}&")).collect();
    check_statuses(
        &layer,
        &[(400, &format!("GET /?{repeated} | host: a")), (200, "GET /?a=0 | host: a")],
    );
}

/// Checks which requests a rule that refuses all applies to.
#[track_caller]
fn check_matches(settings: &str, matching: &[&str], others: &[&str]) {
    let (layer, _) = create_layer(&format!("rule=[{{ rate='0/s', {settings} }}]"));
    matching.iter().for_each(|request| check_statuses(&layer, &[(429, request)]));
    others.iter().for_each(|request| check_statuses(&layer, &[(200, request)]));
}

#[test]
fn spelling_escapes_no_condition() {
    for setting in ["match", "match_headers"] {
        check_matches(
            &format!("path='/**', {setting}={{ host='API.example' }}"),
            &[
                "GET https://api.example/",
                "GET / | host: api.example:443",
                "GET / | host: api.Example.",
            ],
            &["GET / | host: api.example.org", "GET /"],
        );
    }
    check_matches(
        "path='/**', match_headers={ content-type='application/json' }",
        &["POST / | content-type: Application/JSON ; charset=utf-8"],
        &["POST / | content-type: application/json5"],
    );
    check_matches(
        "path='/{kind}', match={ 'query:format'=['csv', 'xml'], 'path:kind'='report', ip='192.0.2.0/24' }",
        &["GET /report?format=CSV", "GET /%72eport?format=a&form%61t=%78ml&format=b"],
        &[
            "GET /report?format=json",
            "GET /other?format=csv",
            "GET /report?format=csv | peer: 198.51.100.1",
        ],
    );
    check_matches(
        "path='/**', match_present='query:debug', match_absent=['header:authorization', 'attribute:user']",
        &["GET /?debug", "GET /?debug=1 | authorization:  "],
        &["GET /", "GET /?debug | authorization: a", "GET /?debug | @user: ann"],
    );
}

#[test]
fn methods_and_exclusions_apply_to_their_own_pattern_and_rule() {
    check_matches(
        "path=['/orgs/**', 'post, PUT /search', 'GET /a'], exclude=['/orgs/*/avatar', 'DELETE /orgs/old/']",
        &[
            "GET /orgs/a",
            "PUT /search",
            "HEAD /a",
            "GET /orgs/a/avatar/../x",
            "GET /orgs/../avatar/../orgs/b",
            "GET /orgs/old/",
        ],
        &["GET /search", "POST /a", "GET /orgs/a/avatar", "DELETE /orgs/old/"],
    );
    let (layer, _) = create_layer(
        "exempt='OPTIONS /**'\nrule=[{path='/**', rate='1/h'}, {path='/**', rate='0', exclude='/a'}]",
    );
    check_statuses(
        &layer,
        &[(429, "GET /b"), (200, "GET /a"), (429, "GET /a"), (200, "OPTIONS /b")],
    );
}

#[test]
fn builder_has_the_same_settings() {
    let rule = Rule::new("GET /{org}/**", TokenBucket::new(Rate::per_hour(1)))
        .key(Key::fields(["attribute:user", "path:org"]))
        .with_exclusion("/*/free")
        .with_match("host", "a")
        .with_match_present("attribute:user")
        .with_match_absent("cookie:staff")
        .with_refused_key("bob|o");
    let builder = RateLimitLayer::builder().rule(rule).rule(Rule::refuse_all("/closed"));
    let layer = builder.clock(ManualClock::new()).build().unwrap();
    let request = "GET /o/a | host: a | @user: ann";
    check_statuses(
        &layer,
        &[(200, request), (429, request), (429, "GET /o/a | host: a | @user: bob")],
    );
    check_statuses(
        &layer,
        &[(200, &request.replace("/a", "/free")), (200, &format!("{request} | cookie: staff=1"))],
    );
    assert!(
        !send_request(&layer, parse_request("GET /closed")).headers().contains_key("retry-after")
    );
}

#[test]
fn proxy_without_address_or_client_is_handled() {
    let config = "trusted_proxies=['UNIX', '10.0.0.0/8']\nexempt='10.0.0.0/8'\nforwarded_header='forwarded'\nrule=[{path='/**', rate='1/h', key='ip'}]";
    let (layer, _) = create_layer(config);
    let (on_socket, unknown) = (
        "GET / | peer: none | forwarded: for=192.0.2.9",
        "GET / | peer: 10.0.0.1 | forwarded: for=unknown",
    );
    check_statuses(
        &layer,
        &[(200, on_socket), (429, "GET / | peer: 192.0.2.9"), (500, "GET / | peer: none")],
    );
    check_statuses(&layer, &[(200, unknown), (429, unknown), (200, "GET / | peer: 10.0.0.1")]);
    let layer = create_hourly("path='/**', key='ip'");
    check_statuses(&layer, &[(500, "GET / | peer: none | x-forwarded-for: 192.0.2.9")]);
    let response =
        send_request(&layer, parse_request("POST / | peer: none | content-type: application/grpc"));
    assert_eq!(
        (response.status().as_u16(), response.headers()["grpc-status"].as_bytes()),
        (200, &b"13"[..])
    );
    assert!(response.headers()["grpc-message"].to_str().unwrap().contains("Builder::peer"));
}

#[test]
fn yaml_loads_as_people_write_it() {
    let text = "$schema: limits.json\nipv6_prefix: '64'\nredis: ''\nredis_prefix: 7\nexempt: [~, /free]\ntrusted_proxies: [192.0.2.1, ~]
rules:
- { path: /**, rate: 1/h, key: 'header:k', methods: [~, GET], charge_statuses: [200, ~], overrides: { 12345: 2/h } }";
    let layer =
        RateLimitLayer::from_config(serde_yaml_ng::from_str::<Config>(text).unwrap()).unwrap();
    let request = "GET / | k: 12345";
    check_statuses(
        &layer,
        &[
            (200, request),
            (200, request),
            (429, request),
            (200, "GET /free | k: 12345"),
            (200, "PUT / | k: 12345"),
        ],
    );
    check_statuses(&layer, &[(200, "GET /"), (200, "GET / | x-forwarded-for: 192.0.2.7")]);
}

#[test]
fn ambiguous_settings_name_their_cause() {
    for (settings, expected) in [
        ("path='/a, /b'", "as a list"),
        ("path='GTE /a'", "none of GET"),
        ("path='post api/a'", "leading slash"),
        ("path='POST:/a'", "leading slash"),
        ("path='POST/a'", "leading slash"),
        ("path='/a', match={host='*.example.com'}", "wildcard"),
        ("path='/a', match_present='query:a=1'", "one name"),
        ("path='/a', exclude='10.0.0.0/8'", "exempt"),
        ("path='POST /a', methods='GET'", "match nothing"),
        ("path='/a', key='header:foo+bar'", "as a list"),
        ("path='/a', key=['ip', 'global']", "none of ip"),
        ("path='/a', key=[]", "1 to 8"),
        ("path='/{id}', key='path:org'", "{org}"),
        ("path='/{a}.{b}', key='path:a'", "another wildcard"),
        ("path='/**/{a}/**', key='path:a'", "position"),
        ("path='/a', match={ ip='localhost' }", "not an address"),
        ("path='/a', match={ user='ann' }", "attribute:NAME"),
        ("path='/a', match_present='host', match_absent='host'", "both"),
        ("path='/a', key=['ip', 'host'], overrides={ a='2/h' }", "between the values"),
        ("path='/a', max_concurrent=0", "0/s"),
        ("path='/a' }]\nredis_fallback='nonsense'\n#", "grant-all"),
    ] {
        let config = toml::from_str(&format!("rule=[{{ rate='1/h', {settings} }}]")).unwrap();
        let message = RateLimitLayer::from_config(config).unwrap_err().to_string();
        assert!(message.contains(expected), "{message}");
    }
}

#[test]
fn example_config_applies() {
    let (layer, _) = create_layer(include_str!("../../examples/server.toml"));
    check_statuses(
        &layer,
        &[(429, "GET /a | host: v1.example.com"), (429, "GET /orgs/acme/a | @user: mallory")],
    );
    let count_granted = |request| {
        (0..30).filter(|_| send_request(&layer, parse_request(request)).status() == 200).count()
    };
    let requests =
        ["GET /orgs/acme/a | @user: bob", "GET /orgs/acme/a | @user: ann", "GET /orgs/acme/a"];
    assert_eq!(requests.map(count_granted), [10, 30, 20]);
}
