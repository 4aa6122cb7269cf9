use std::time::Duration;

use super::*;
use crate::cache::OnError;
use crate::store::Policy;

const MOVIES: &str = r#"memory = "1GiB"
eviction = "lfu"
gateway = "127.0.0.1:8080"

[backend.db]
type = "mysql"
url = "${MYSQL_URL}"

[backend.media]
type = "s3"
bucket = "movies"
timeout = "3s"

[route.users]
key = "user:{id:int}"
backend = "db"
table = "users"
select = "password"
ttl = "5m"
preload = true
watch = true
reserve = "64MiB"
prefetch = ["recs:{id}"]

[route.recs]
key = "recs:{id:int}"
backend = "media"
object = "recs/{id}.json"
ttl = "1d"
type = "str"
prefetch = [{ each = "$.posters[*]", key = "posters/{value}" }]

[route.posters]
key = "posters/{name}"
backend = "media"
ttl = "7d"
stale = "1d"
publish = true
"#;

fn parse_with(text: &str, overrides: &Settings) -> Result<Config, String> {
    let variables = |name: &str| (name == "MYSQL_URL").then(|| "mysql://app:hunter2@db/movies".into());
    Config::parse(text, Path::new("/etc/larder/app.toml"), overrides, &variables)
        .map_err(|e| format!("{e:#}"))
}

fn parse(text: &str) -> Result<Config, String> {
    parse_with(text, &Settings::default())
}

fn edited(old: &str, new: &str) -> String {
    assert!(MOVIES.contains(old), "{old}");
    MOVIES.replacen(old, new, 1)
}

fn identities(text: &str) -> Vec<u64> {
    parse(text).unwrap().routes.iter().map(|route| route.identity).collect()
}

#[test]
fn the_file_becomes_routes_in_its_own_order() {
    let config = parse(MOVIES).unwrap();
    assert_eq!((config.settings.memory, config.settings.eviction), (Some(1 << 30), Some(Policy::Lfu)));
    let [users, recs, posters] = &config.routes[..] else { panic!("three routes") };
    assert_eq!((&*users.name, users.ttl, users.reserve), ("users", Duration::from_secs(300), 64 << 20));
    assert!(users.preload && users.watch && !users.publish && users.stale.is_none());
    assert_eq!((users.max_size, users.wait.as_millis(), users.on_error), (16 << 20, 750, OnError::Miss));
    assert_eq!((recs.flags, recs.origin.timeout.as_secs(), recs.origin.max_loads), (16, 3, 64));
    assert_eq!((users.origin.max_loads, users.feed_down_ttl.as_secs()), (8, 5));
    assert_eq!(recs.prefetch[0].each, Some("$.posters[*]".parse().unwrap()));
    assert_eq!((posters.stale, posters.publish), (Some(Duration::from_secs(86_400)), true));
    assert_eq!(config.backends[0].origin.location(), "mysql://db:3306/movies");
    assert_eq!(config.warnings, [""; 0]);
}

#[test]
fn other_spellings_mean_the_same() {
    for text in [
        format!("\u{feff}{}", MOVIES.replace('\n', "\r\n")),
        edited("\"5m\"", "300"),
        edited("\"5m\"", "\"${TTL:-5 min}\""),
        edited("\"64MiB\"", "\"64MB\""),
        edited("watch = true", "watch = \"yes\""),
        edited("[\"recs:{id}\"]", "\"recs:{id}\""),
        edited("\"mysql\"", "'MySQL'"),
    ] {
        assert_eq!(identities(&text), identities(MOVIES), "{text}");
        let users = &parse(&text).unwrap().routes[0];
        assert_eq!((users.reserve, users.prefetch.len()), (64 << 20, 1));
    }
}

#[test]
fn each_mistake_names_its_line_and_its_fix() {
    let query = "query = \"SELECT password FROM users WHERE id = :id\"\n#";
    let table = "table = \"users\"\nselect";
    for (text, line, fix) in [
        (edited("memory", "memroy"), 1, "did you mean `memory`?"),
        (edited("\"1GiB\"", "1024"), 1, "with its unit"),
        (edited("\"1GiB\"", "1GiB"), 1, "name = \"value\""),
        (edited("eviction ", "eviction\u{a0}"), 2, "no-break space"),
        (edited("\"lfu\"", "\u{201c}lfu\u{201d}"), 2, "curly quote"),
        (edited("\"lfu\"", "\"random\""), 2, "lru, lfu, fifo, ttl"),
        (edited(":8080", ""), 3, "a host and a port"),
        (edited("[backend.db]", "[backend]"), 6, "[backend.db]"),
        (edited("type = \"mysql\"", ""), 5, "add type ="),
        (edited("MYSQL_URL", "DB_URL"), 7, "DB_URL is not set"),
        (edited("\"movies\"", "\"s3://movies/x\""), 11, "name alone"),
        (edited("timeout = \"3s\"", "path = \"x\""), 12, "use one of: bucket"),
        (edited("timeout = \"3s\"", "events_token = \"t\""), 12, "add http ="),
        (edited("timeout = \"3s\"", "threads = 2"), 12, "move it above"),
        (edited("[route.users]", "[route.\"my users\"]"), 14, "letters, digits"),
        (edited("[route.users]", "[routes.users]"), 14, "did you mean `route`?"),
        (edited("ttl = \"5m\"", ""), 14, "add ttl = \"5m\""),
        (edited("{id:int}", "{id:float}"), 15, "{name:int}"),
        (edited("backend = \"db\"", "backend = \"DB\""), 16, "did you mean `db`?"),
        (edited("table = ", "object = "), 17, "use `table`"),
        (edited("\"password\"", "[]"), 18, "at least one column"),
        (edited("\"5m\"", "\"500ms\""), 19, "from 1s"),
        (edited("preload = true", "ttl = 5"), 20, "each setting once"),
        (edited("preload = true", "max_size = \"257MiB\""), 20, "quarter of the memory, 256"),
        (edited("preload = true", "rows = \"all\""), 20, "goes with `query`"),
        (edited(table, query), 20, "cannot be listed"),
        (edited("\"64MiB\"", "64"), 22, "with its unit"),
        (edited("recs:{id}", "recs:{user}"), 23, "no {user}; use {id}"),
        (edited("recs:{id}", "recs:{value}"), 23, "needs `each`"),
        (edited("recs:{id:int}", "user:{id}"), 26, "route users (user:{id:int})"),
        (edited("recs/{id}.json", "recs.json"), 28, "{id} is missing"),
        (edited("object = ", "table = "), 28, "not for a backend of type s3"),
        (edited("type = \"str\"", "type = \"str\"\nflags = 1"), 31, "one or the other"),
        (edited("type = \"str\"", "reserve = \"1000MiB\""), 30, "reserves come to 1.04 GiB"),
        (edited("type = \"str\"", "watch = true"), 30, "`events_queue` or `events_token`"),
        (edited("$.posters[*]", "posters"), 31, "write a JSONPath"),
        (edited("posters/{value}", "posters/{id}"), 31, "put {value}"),
        (edited("publish = true", "publish = \"maybe\""), 38, "true or false"),
    ] {
        for text in [text.replace('\n', "\r\n"), text] {
            let error = parse(&text).err().unwrap_or_else(|| panic!("accepted, instead of: {fix}"));
            assert!(
                error.starts_with(&format!("/etc/larder/app.toml:{line}: ")) && error.contains(fix),
                "{error}"
            );
        }
    }
}

const SESSIONS: &str = "[route.sessions]\nkey = \"session:{id}\"\n";

#[test]
fn a_route_with_only_a_key_is_a_family() {
    let text =
        edited("publish", "compress = true\npublish") + SESSIONS + "reserve = \"1MiB\"\ncompress = false";
    let config = parse(&text).unwrap();
    let [sessions] = &config.families[..] else { panic!("one family") };
    assert_eq!((&*sessions.name, sessions.reserve, sessions.compress), ("sessions", 1 << 20, Some(false)));
    assert_eq!(
        config.routes.iter().map(|route| route.compress).collect::<Vec<_>>(),
        [None, None, Some(true)]
    );
    assert_eq!((config.settings.compress, config.warnings.len()), (None, 0));
    assert_eq!(identities(&text), identities(MOVIES));
}

#[test]
fn a_family_refuses_what_needs_an_origin() {
    for key in ["ttl", "watch", "preload", "prefetch", "publish", "stale", "type", "table", "object"] {
        let error = parse(&format!("{SESSIONS}{key} = 1")).err().unwrap();
        assert!(error.contains(&format!(":3: route.sessions.{key}: this needs an origin")), "{error}");
    }
}

#[test]
fn families_and_other_routes_share_the_keys_and_the_memory() {
    let error = |more: &str| parse(&format!("{MOVIES}{more}")).err().unwrap();
    assert!(error(&SESSIONS.replace("session:", "user:")).contains("route users (user:{id:int})"));
    assert!(error(&format!("{SESSIONS}reserve = \"1000MiB\"")).contains("reserves come to 1.04 GiB"));
}

#[test]
fn a_prefetch_rule_is_refused_only_if_a_family_takes_all_its_keys() {
    let with = |target, family, posters| {
        let text = edited("recs:{id}", target).replace("posters/{name}", posters);
        parse(&(text + &SESSIONS.replace("session:{id}", family))).err()
    };
    for posters in ["posters/{name}", "{name}"] {
        let error = with("session:{id}", "session:{id}", posters).unwrap();
        assert!(
            error.contains(":23: route.users.prefetch: session:{id} belongs to route sessions"),
            "{error}"
        );
    }
    assert_eq!(with("recs:{id}", "{anything}", "posters/{name}"), None);
    assert_eq!(with("recs:{id}", "posters/drafts/{name}", "posters/{name}"), None);
}

#[test]
fn no_error_repeats_a_secret_wherever_it_is_put() {
    let mut refused = 0;
    let text =
        edited("timeout = \"3s\"", "endpoint = \"http://s3\"\nevents_queue = \"http://sqs\"\nmax_loads = 1");
    for line in text.lines() {
        let Some((key, _)) = line.split_once(" = ") else { continue };
        let url = "http://app:hunter2@db/x";
        for secret in
            ["\"${MYSQL_URL}\"", &format!("\"{url}\""), &format!("\"{url}"), url, &format!("[\"{url}\"]")]
        {
            if let Err(error) = parse(&text.replacen(line, &format!("{key} = {secret}"), 1)) {
                assert!(!error.contains("hunter2"), "{error}");
                refused += 1;
            }
        }
    }
    assert!(refused > 100, "{refused}");
}

#[test]
fn routes_are_checked_against_the_memory_in_force() {
    let flags = |memory| Settings { memory: Some(memory), ..Settings::default() };
    assert!(parse_with(MOVIES, &flags(32 << 20)).err().unwrap().contains("the memory is 32"));
    let small = parse_with(&edited("reserve = \"64MiB\"", ""), &flags(8 << 20)).unwrap();
    assert_eq!(small.routes[0].max_size, 2 << 20);
}

#[test]
fn paths_are_relative_to_the_file() {
    let config =
        parse("listen = \"run/s\"\n[backend.files]\ntype = \"directory\"\npath = \"./data\"").unwrap();
    assert_eq!(config.backends[0].origin.location(), "/etc/larder/data");
    assert_eq!(config.settings.listen.unwrap()[0].endpoint, "/etc/larder/run/s".parse().unwrap());
}

#[test]
fn a_route_keeps_its_identity_until_it_or_its_origin_changes() {
    let before = identities(MOVIES);
    let changed = |old, new| {
        identities(&edited(old, new)).iter().zip(&before).map(|(new, old)| new != old).collect::<Vec<_>>()
    };
    assert_eq!(changed("${MYSQL_URL}", "mysql://other:rotated@db/movies"), [false; 3]);
    assert_eq!(changed("\"3s\"", "\"4s\""), [false; 3]);
    assert_eq!(changed("${MYSQL_URL}", "mysql://app@db/staging"), [true, false, false]);
    assert_eq!(changed("${MYSQL_URL}", "mysql://app@db/movies?timezone=UTC"), [true, false, false]);
    assert_eq!(changed("\"password\"", "[\"password\"]"), [true, false, false]);
    assert_eq!(changed("\"movies\"", "\"films\""), [false, true, true]);
    assert_eq!(changed("\"7d\"", "\"1h\"\nwait = \"1s\"\nreserve = \"1MiB\""), [false; 3]);
    assert_eq!(changed("\"str\"", "\"int\""), [false, true, false]);
}

#[test]
fn settings_that_do_nothing_are_warned_of() {
    let warnings = parse(&edited("recs:{id}", "rec:{id}").replace("gateway = ", "# ")).unwrap().warnings;
    assert_eq!(warnings.len(), 2);
    assert!(warnings[0].contains(":23: route.users.prefetch: no route matches rec:{id}"), "{warnings:?}");
    assert!(warnings[1].contains(":38: route.posters.publish"), "{warnings:?}");
    assert!(parse("").unwrap().warnings[0].contains("sets nothing"));
}
