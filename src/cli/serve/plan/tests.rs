use std::fs;
use std::time::Duration;

use super::*;
use crate::cli::tests::flags;

fn plan_with(arguments: &[&str], environment: &[(&str, &str)]) -> Result<Plan, String> {
    let variables =
        |name: &str| environment.iter().find(|(set, _)| *set == name).map(|(_, value)| (*value).into());
    Plan::new(&flags(arguments).map_err(|error| error.to_string())?, &variables)
        .map_err(|error| format!("{error:#}"))
}

fn plan(line: &str) -> Result<Plan, String> {
    plan_with(&line.split_whitespace().collect_vec(), &[])
}

#[test]
fn the_defaults_are_memcacheds_but_for_the_address() {
    let Plan { store, server, addresses, .. } = plan("").unwrap();
    assert_eq!((store.memory, store.max_item, store.policy), (64 << 20, 1 << 20, Policy::Lru));
    assert_eq!((server.threads, server.max_connections, server.protocols), (4, 1024, Protocols::Auto));
    assert_eq!(addresses, Addresses::Loopback);
}

#[test]
fn a_flag_and_its_value_may_be_one_argument() {
    let chart =
        ["memcached", "-m 2048", "-I 26214400", "-c 50", "-u 11211", "-o modern", "-l ::1", "-p -1", "-v"];
    let plan = plan_with(&chart, &[]).unwrap();
    assert_eq!((plan.store.memory, plan.store.max_item), (2 << 30, 25 << 20));
    assert_eq!((plan.server.max_connections, plan.server.verbosity), (50, 1));
    assert_eq!(plan.addresses, Addresses::Named(Listen::list("::1").unwrap()));
    assert_eq!(plan.inert, ["-o modern"]);
}

#[test]
fn the_last_repeat_wins_and_lists_grow() {
    for line in ["-m128", "-m 64 -m 128", "--memory-limit=128", "--memory-l 128", "-m 128m", "-vvm 128MB"] {
        assert_eq!(plan(line).unwrap().store.memory, 128 << 20, "{line}");
    }
    assert_eq!(plan("--eviction lfu -M").unwrap().store.policy, Policy::Ttl);
    assert_eq!(plan("-M --eviction lfu").unwrap().store.policy, Policy::Lfu);
    let plan = plan("-l a,b -o idle_timeout=3 -l c -C -C --extended=no_lru_crawler,modern -R 5").unwrap();
    assert_eq!(plan.addresses, Addresses::Named(Listen::list("a,b,c").unwrap()));
    assert_eq!(plan.server.idle_timeout, Some(Duration::from_secs(3)));
    assert!(!plan.store.sweep && !plan.store.cas_enabled);
    assert_eq!(plan.inert, ["-R", "-o modern"]);
}

#[test]
fn compression_is_off_unless_it_is_asked_for() {
    let compresses =
        |arguments, variable| plan_with(arguments, &[("LARDER_COMPRESS", variable)]).unwrap().store.compress;
    assert!(!compresses(&[], ""));
    assert!(compresses(&["--compress", "stray"], "") && compresses(&[], "true"));
    assert!(!compresses(&["--compress=false"], "true"));
}

#[test]
fn what_cannot_be_honoured_is_refused_by_name() {
    for (line, cause) in [
        ("-U 11211", "no UDP"),
        ("-e /dev/shm/cache", "memory file"),
        ("-o modern,ext_path=/data:1G", "extstore"),
        ("-o proxy_config=x.lua", "proxy"),
        ("-o drop_privileges", "seccomp"),
        ("-o moddern", "-o moddern: unknown option"),
        ("-I 1000", "from 1k"),
        ("-I 33m", "half of the memory"),
        ("-t 0", "from 1 to"),
        ("-c 0", "from 1 to"),
        ("-B http", "ascii"),
        ("-a 999", "octal"),
        ("-S -B auto", "only the binary"),
        ("-Y users -l proto[binary]:localhost", "only the text"),
        ("-Y users -S", "cannot be used with"),
        ("-l proto[ascii]:a,b", "same protocols"),
        ("-o ssl_verify_mode=2", "add -Z"),
        ("-l mtls:localhost", "add -Z"),
        ("-Z -o ssl_verify_mode=4", "from 0 to 3"),
        ("-Z -s /run/s", "Unix socket"),
        ("-Z -l mtls:a,b", "all or on none"),
    ] {
        let error = plan(line).err().unwrap_or_else(|| panic!("accepted: {line}"));
        assert!(error.contains(cause), "{line}: {error}");
    }
}

#[test]
fn a_login_picks_its_protocol_and_mtls_asks_for_certificates() {
    assert_eq!(plan("-S").unwrap().server.protocols, Protocols::Binary);
    assert_eq!(plan("-Y users -U 0").unwrap().server.protocols, Protocols::Text);
    let tls = plan("-Z -l notls:a,mtls:b").unwrap().security.tls.unwrap();
    assert_eq!(tls.client_certificates, ClientCertificates::Required);
}

#[test]
fn flags_outrank_variables_which_outrank_the_file() {
    let file = tempfile::NamedTempFile::new().unwrap();
    fs::write(&file, "memory = \"100MiB\"\nthreads = 1\neviction = \"fifo\"\nlisten = [\"a\", \"b\"]")
        .unwrap();
    let environment = [
        ("LARDER_CONFIG", file.path().to_str().unwrap()),
        ("LARDER_MEMORY", "200MiB"),
        ("LARDER_THREADS", "2"),
        ("LARDER_EVICTION", ""),
        ("LARDER_PORT", "tcp://192.0.2.1:11211"),
    ];
    let Plan { store, addresses, .. } = plan_with(&["-m", "300"], &environment).unwrap();
    assert_eq!((store.memory, store.threads, store.policy), (300 << 20, 2, Policy::Fifo));
    assert_eq!(addresses, Addresses::Named(Listen::list("a,b").unwrap()));
    assert!(plan_with(&[], &[("LARDER_THREADS", "many")]).err().unwrap().starts_with("LARDER_THREADS: "));
}

#[test]
fn a_container_listens_everywhere_only_without_routes() {
    let file = tempfile::NamedTempFile::new().unwrap();
    let environment = [(IN_CONTAINER, "1"), ("LARDER_CONFIG", file.path().to_str().unwrap())];
    let plain = plan_with(&[], &environment).unwrap();
    assert_eq!(plain.addresses, Addresses::Everywhere);

    let routed =
        "backend.b = { type = 'directory', path = '.' }\nroute.r = { key = '{k}', backend = 'b', ttl = 1 }";
    fs::write(&file, routed).unwrap();
    assert!(plan_with(&[], &environment).err().unwrap().contains("-l 127.0.0.1"));
    assert!(plain.reread(&|_| None).err().unwrap().to_string().contains("-l 127.0.0.1"));
    assert_eq!(plan_with(&["-l", "127.0.0.1"], &environment).unwrap().config.routes.len(), 1);
}
