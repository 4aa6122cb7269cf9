//! Loads against everything else, through a real socket. The origin is a fake that holds each load
//! at a gate, so every interleaving is forced rather than hoped for.

use std::collections::HashMap;
use std::io::{BufRead, BufReader, Write};
use std::net::TcpStream;
use std::sync::{Arc, mpsc};
use std::time::Duration;

use async_trait::async_trait;
use futures_util::future::OptionFuture;
use larder::cache::{Cache, FeedState, OnError, OriginOptions, PrefetchRule, RouteOptions};
use larder::net::Listener;
use larder::origin::{Answer, Backend, Cursor, Error, Found, Listed, Request, Room, Scan};
use larder::security::Security;
use larder::server::{Server, ServerOptions};
use larder::store::StoreOptions;
use tokio::runtime::Runtime;
use tokio::sync::oneshot;

const PATIENCE: Duration = Duration::from_secs(20);
/// The name under which a listing waits at the gate.
const PAGE: &str = "(page)";
/// The value that stands for "not modified".
const UNCHANGED: &str = "(unchanged)";

/// A value, an absence or a failure.
type Verdict = Result<Option<&'static str>, Error>;
type Held = (String, oneshot::Sender<Verdict>);

struct Gate(mpsc::Sender<Held>);

impl Gate {
    async fn hold(&self, name: &[u8]) -> Verdict {
        let (open, opened) = oneshot::channel();
        self.0.send((String::from_utf8_lossy(name).into(), open)).unwrap();
        opened.await.expect("the test makes this backend panic")
    }
}

#[async_trait]
impl Backend for Gate {
    async fn load(&self, request: &Request, room: &Room) -> Result<Answer, Error> {
        if request.key.starts_with(b"k:-") {
            return Ok(Answer::Unnameable);
        }
        Ok(match self.hold(&request.key).await? {
            Some(UNCHANGED) => Answer::Unchanged,
            Some(value) => Answer::Found { value: room.copy(value.as_bytes()).await?, etag: None },
            None => Answer::Absent,
        })
    }

    async fn scan(&self, _: &Scan, room: &Room, found: &mut Found<'_>) -> Result<Option<Cursor>, Error> {
        let value = self.hold(PAGE.as_bytes()).await?;
        for key in ["k:1", "k:2", "k:3", "k:4"] {
            // With no value, the listing has only keys.
            let value = OptionFuture::from(value.map(|value| room.copy(value.as_bytes()))).await;
            found(key.as_bytes(), value.transpose()?.map_or(Listed::Key, Listed::Value));
        }
        Ok(None)
    }

    fn describe(&self, _: &Request) -> String {
        "the gate".into()
    }
}

/// A gate that takes keys in batches, and answers them one by one.
struct Batched(Arc<dyn Backend>);

#[async_trait]
impl Backend for Batched {
    async fn load(&self, request: &Request, room: &Room) -> Result<Answer, Error> {
        self.0.load(request, room).await
    }

    fn batch_size(&self) -> usize {
        8
    }

    fn describe(&self, request: &Request) -> String {
        self.0.describe(request)
    }
}

struct Node {
    cache: Arc<Cache>,
    address: String,
    arrivals: mpsc::Receiver<Held>,
    _server: Server,
    _runtime: Runtime,
}

impl Node {
    fn start(adjust: impl FnOnce(&mut RouteOptions)) -> Node {
        let runtime = Runtime::new().unwrap();
        let (gate, arrivals) = mpsc::channel();
        let origin = OriginOptions { timeout: 3 * PATIENCE, ..OriginOptions::new("gate") };
        let mut route = RouteOptions::new(
            "keys",
            "k:{id:int}".parse().unwrap(),
            origin,
            Arc::new(Gate(gate)),
            30 * PATIENCE,
        );
        route.wait = PATIENCE;
        adjust(&mut route);
        let listener = Listener::tcp("127.0.0.1:0".parse().unwrap(), 512).unwrap();
        let address = listener.address().to_string();
        let (cache, server) = runtime.block_on(async {
            let cache = Cache::start(StoreOptions::default());
            cache.set_routes(vec![route]);
            let options = ServerOptions { threads: 2, ..ServerOptions::default() };
            (cache.clone(), Server::start(cache, options, vec![listener], Security::default()).unwrap())
        });
        Node { cache, address, arrivals, _server: server, _runtime: runtime }
    }

    fn client(&self, request: &str) -> Client {
        let stream = TcpStream::connect(&self.address).unwrap();
        stream.set_read_timeout(Some(PATIENCE)).unwrap();
        (&stream).write_all(request.replace('|', "\r\n").as_bytes()).unwrap();
        Client(BufReader::new(stream))
    }

    fn ask(&self, request: &str, reply: &str) {
        self.client(request).gets(reply);
    }

    /// Waits for the next load to reach the gate.
    fn held(&self, key: &str) -> Load {
        let (name, open) = self.arrivals.recv_timeout(PATIENCE).unwrap();
        assert_eq!(name, key);
        Load(open)
    }

    fn all_held(&self, count: usize) -> HashMap<String, Load> {
        (0..count)
            .map(|_| self.arrivals.recv_timeout(PATIENCE).unwrap())
            .map(|(key, open)| (key, Load(open)))
            .collect()
    }

    /// Puts a changed copy of the route in force, as a reload does.
    fn reload(&self, adjust: impl FnOnce(&mut RouteOptions)) {
        let mut route = self.cache.route("keys").unwrap().options.clone();
        adjust(&mut route);
        self.cache.set_routes(vec![route]);
    }

    fn fill(&self, key: &str, value: &'static str) {
        let mut reader = self.client(&format!("get {key}|"));
        self.held(key).finds(value);
        reader.gets(&format!("VALUE {key} 0 {}|{value}|END|", value.len()));
    }

    fn open_breaker(&self) {
        for _ in 0..5 {
            let mut reader = self.client("get k:1|");
            self.held("k:1").fails();
            reader.gets("END|");
        }
        self.until(|route| route.breaker_open);
    }

    fn until(&self, condition: impl Fn(&larder::cache::RouteReport) -> bool) {
        let holds = || condition(&self.cache.route_reports()[0]);
        assert!((0..4000).any(|_| holds() || (std::thread::sleep(PATIENCE / 4000), false).1));
    }
}

struct Load(oneshot::Sender<Verdict>);

impl Load {
    fn finds(self, value: &'static str) {
        self.0.send(Ok(Some(value))).unwrap();
    }

    fn finds_nothing(self) {
        self.0.send(Ok(None)).unwrap();
    }

    fn fails(self) {
        self.0.send(Err(Error::outage("down"))).unwrap();
    }
}

struct Client(BufReader<TcpStream>);

impl Client {
    fn line(&mut self) -> String {
        let mut line = String::new();
        self.0.read_line(&mut line).unwrap();
        line.replace("\r\n", "|")
    }

    #[track_caller]
    fn gets(&mut self, reply: &str) {
        assert_eq!(reply.matches('|').map(|_| self.line()).collect::<String>(), reply);
    }
}

#[test]
fn a_load_never_overwrites_a_write() {
    for (write, reply) in
        [("set k:1 0 0 3|new|", "STORED|"), ("add k:1 0 0 3|new|", "STORED|"), ("ms k:1 3|new|", "HD|")]
    {
        let node = Node::start(|_| {});
        let mut reader = node.client("get k:1|");
        let load = node.held("k:1");
        node.ask(write, reply);
        load.finds("old");
        reader.gets("VALUE k:1 0 3|old|END|");
        node.ask("get k:1|", "VALUE k:1 0 3|new|END|");
    }
}

#[test]
fn after_an_invalidation_a_load_neither_stores_nor_is_joined() {
    let invalidations: [&dyn Fn(&Node); 13] = [
        &|node| node.ask("touch k:1 -1|", "NOT_FOUND|"),
        &|node| node.ask("delete k:1|", "NOT_FOUND|"),
        &|node| node.ask("md k:1 I|", "NF|"),
        // Clients send these after changing the origin, to update the key only if it is cached.
        &|node| node.ask("replace k:1 0 0 1|x|", "NOT_STORED|"),
        &|node| node.ask("append k:1 0 0 1|x|", "NOT_STORED|"),
        &|node| node.ask("cas k:1 0 0 1 1|x|", "NOT_FOUND|"),
        &|node| node.ask("incr k:1 1|", "NOT_FOUND|"),
        &|node| node.ask("flush_all|", "OK|"),
        &|node| node.ask("purge k:|", "OK|"),
        &|node| node.ask("set k:1 0 -1 1|x|", "STORED|"),
        &|node| node.ask("set k:1 0 0 2000000|", "SERVER_ERROR object too large for cache|"),
        &|node| node.cache.invalidate(&node.cache.route("keys").unwrap(), b"k:1"),
        &|node| node.cache.purge_route(&node.cache.route("keys").unwrap(), "a test"),
    ];
    for (invalidate, old_lands_last) in itertools::iproduct!(invalidations, [false, true]) {
        let node = Node::start(|_| {});
        let mut early = node.client("get k:1|");
        let old = node.held("k:1");
        invalidate(&node);
        let mut late = node.client("get k:1|");
        let new = node.held("k:1");
        let mut landings = [(old, "old", &mut early), (new, "new", &mut late)];
        landings.rotate_left(old_lands_last.into());
        for (load, value, reader) in landings {
            load.finds(value);
            reader.gets(&format!("VALUE k:1 0 3|{value}|END|"));
        }
        node.ask("get k:1|", "VALUE k:1 0 3|new|END|");
    }
}

#[test]
fn a_delayed_flush_cancels_the_loads_under_way_when_it_fires() {
    let node = Node::start(|_| {});
    node.ask("set k:9 0 0 1|x|flush_all 2|", "STORED|OK|");
    let mut reader = node.client("get k:1|");
    let load = node.held("k:1");
    node.until(|route| route.items == 0);
    load.finds("old");
    reader.gets("VALUE k:1 0 3|old|END|");
    node.ask("touch k:1 0|", "NOT_FOUND|");
}

#[test]
fn the_token_of_a_superseded_load_wins_no_cas() {
    let node = Node::start(|_| {});
    let mut reader = node.client("gets k:1|");
    let load = node.held("k:1");
    node.ask("ms k:1 3 c q|new|mn|", "MN|");
    load.finds("old");
    let token = reader.line().rsplit(' ').next().unwrap().to_owned();
    node.ask(&format!("cas k:1 0 0 1 {token}x|"), "EXISTS|");
}

#[test]
fn an_absence_is_remembered_until_a_write_but_not_if_it_was_superseded() {
    let node = Node::start(|route| route.missing_ttl = Some(10 * PATIENCE));
    for superseded in [true, false] {
        let mut reader = node.client("get k:1|");
        let load = node.held("k:1");
        if superseded {
            node.ask("delete k:1|", "NOT_FOUND|");
        }
        load.finds_nothing();
        reader.gets("END|");
    }
    node.ask("get k:1|delete k:1|", "END|NOT_FOUND|");
    let _reader = node.client("get k:1|");
    node.held("k:1");
}

#[test]
fn one_load_serves_everyone_who_waits_and_holds_up_nobody_else() {
    let node = Node::start(|_| {});
    let readers: Vec<_> = (0..200).map(|_| node.client("get k:1|")).collect();
    node.until(|route| route.coalesced == 199);
    node.ask("set other 0 0 1|x|get other|", "STORED|VALUE other 0 1|x|END|");
    node.held("k:1").finds("v");
    readers.into_iter().for_each(|mut reader| reader.gets("VALUE k:1 0 1|v|END|"));
    node.until(|route| (route.loads, route.misses, route.hits) == (1, 200, 0));
}

#[test]
fn a_pipeline_loads_together_and_answers_in_order() {
    let node = Node::start(|_| {});
    let mut reader = node.client("set a 0 0 1|a|get k:1 a k:2|mg k:3 v q|mn|get k:4|");
    let mut loads = node.all_held(4);
    loads.remove("k:4").unwrap().finds("4");
    loads.remove("k:3").unwrap().finds_nothing();
    loads.remove("k:2").unwrap().finds("2");
    loads.remove("k:1").unwrap().finds("1");
    reader.gets("STORED|VALUE k:1 0 1|1|VALUE a 0 1|a|VALUE k:2 0 1|2|END|MN|VALUE k:4 0 1|4|END|");
}

#[test]
fn pipelined_commands_act_as_if_sent_one_at_a_time() {
    let node = Node::start(|_| {});
    let mut reader = node.client("get k:1|incr k:1 1|gat -1 k:2|touch k:2 0|quit|");
    node.held("k:1").finds("41");
    node.held("k:2").finds("v");
    reader.gets("VALUE k:1 0 2|41|END|42|VALUE k:2 0 1|v|END|NOT_FOUND|");
    assert_eq!(reader.line(), "");
}

#[test]
fn only_reads_load() {
    let node = Node::start(|_| {});
    node.ask(
        "touch k:1 0|incr k:1 1|append k:1 0 0 1|x|replace k:1 0 0 1|x|get k:01|add k:1 0 0 1|x|",
        "NOT_FOUND|NOT_FOUND|NOT_STORED|NOT_STORED|END|STORED|",
    );
    assert_eq!(node.cache.route_reports()[0].misses, 0);
}

#[test]
fn placeholders_and_stale_marks_are_not_values() {
    let node = Node::start(|_| {});
    let mut reader = node.client("mg k:1 v N30|get k:1|md k:1 I|mg k:1 v|get k:1|");
    node.held("k:1").finds_nothing();
    node.held("k:1").finds("a");
    node.held("k:1").finds("b");
    reader.gets("VA 0 W||VALUE k:1 0 1|a|END|HD|VA 1 X W|a|VALUE k:1 0 1|b|END|");
}

#[test]
fn nothing_a_client_asks_passes_the_ttl_of_the_route() {
    let node = Node::start(|route| route.ttl = Duration::from_secs(100));
    let mut client = node.client("set k:1 0 0 1|x|touch k:1 9999|gat 0 k:1|mg k:1 T9999 t|");
    client.gets("STORED|TOUCHED|VALUE k:1 0 1|x|END|");
    assert!((80..=100).contains(&client.line().trim_matches(|c: char| !c.is_numeric()).parse().unwrap()));
}

#[test]
fn a_late_load_answers_a_miss_and_goes_on() {
    let node = Node::start(|route| route.wait = Duration::from_millis(50));
    node.ask("get k:1|", "END|");
    node.held("k:1").finds("v");
    node.until(|route| (route.items, route.late) == (1, 1));
    node.ask("get k:1|", "VALUE k:1 0 1|v|END|");
}

#[test]
fn a_failure_or_a_panic_is_one_ending_for_the_command_and_is_not_remembered() {
    const FAILED: &str = "SERVER_ERROR the origin failed or was too slow|";
    for (on_error, ending) in [(OnError::Miss, "END|"), (OnError::Error, FAILED)] {
        let node = Node::start(|route| (route.on_error, route.missing_ttl) = (on_error, Some(PATIENCE)));
        let mut reader = node.client("set a 0 0 1 noreply|a|get k:1 a|get a|");
        node.held("k:1").fails();
        reader.gets(&format!("VALUE a 0 1|a|{ending}VALUE a 0 1|a|END|"));
        let mut reader = node.client("get k:1|");
        drop(node.held("k:1"));
        reader.gets(ending);
    }
}

#[test]
fn a_preload_stores_nothing_that_changed_while_its_page_was_read() {
    let node = Node::start(|route| route.preload = true);
    let page = node.held(PAGE);
    node.ask("set k:1 0 0 3|new|delete k:2|", "STORED|NOT_FOUND|");
    let mut reader = node.client("get k:3|");
    node.held("k:3").finds("new");
    reader.gets("VALUE k:3 0 3|new|END|");
    assert!(!node.cache.is_ready());
    page.finds("old");
    node.until(|_| node.cache.is_ready());
    node.ask(
        "touch k:2 0|get k:1 k:3 k:4|",
        "NOT_FOUND|VALUE k:1 0 3|new|VALUE k:3 0 3|new|VALUE k:4 0 3|old|END|",
    );
}

#[test]
fn a_page_that_a_purge_overtook_is_read_again() {
    let node = Node::start(|route| route.preload = true);
    let page = node.held(PAGE);
    node.ask("purge k|", "OK|");
    page.finds("old");
    let again = node.held(PAGE);
    node.ask("touch k:1 0|", "NOT_FOUND|");
    again.finds("new");
    node.until(|route| route.items == 4);
    node.ask("get k:1|", "VALUE k:1 0 3|new|END|");
}

#[test]
fn a_get_overtakes_the_prefetches_that_wait_before_its_own() {
    let node = Node::start(|route| route.origin.max_loads = 1);
    node.ask("prefetch k:1 k:2 k:3|", "OK|");
    let first = node.held("k:1");
    let mut reader = node.client("get k:3|");
    node.until(|route| route.prefetch_used == 1);
    first.finds("1");
    node.held("k:3").finds("3");
    reader.gets("VALUE k:3 0 1|3|END|");
    node.held("k:2").finds("2");
    node.until(|route| (route.items, route.loads, route.prefetch_issued) == (3, 3, 3));
}

#[test]
fn a_cycle_of_prefetch_rules_ends_and_bad_json_is_only_counted() {
    let rule = PrefetchRule { each: Some("$[*]".parse().unwrap()), key: "k:{value}".parse().unwrap() };
    let node = Node::start(|route| route.prefetch = vec![rule]);
    let mut reader = node.client("get k:1|");
    node.held("k:1").finds("[2]");
    reader.gets("VALUE k:1 0 3|[2]|END|");
    node.held("k:2").finds("[1,2,3]");
    node.held("k:3").finds("[1,");
    node.until(|route| (route.items, route.loads, route.prefetch_malformed) == (3, 3, 1));
    node.ask("get k:3|", "VALUE k:3 0 3|[1,|END|");
}

#[test]
fn keys_that_never_reach_the_origin_neither_close_the_breaker_nor_use_up_its_trials() {
    let node = Node::start(|_| {});
    node.open_breaker();
    node.until(|route| {
        let probed = route.absent >= 3;
        if !probed {
            node.ask("get k:-1|", "END|");
        }
        probed
    });
    node.until(|route| route.latency.count() == route.origin_requests);
    assert!(node.cache.route_reports()[0].breaker_open);
    let _reader = node.client("get k:1|");
    node.held("k:1").finds("v");
    node.until(|route| !route.breaker_open);
}

#[test]
fn a_placeholder_that_is_marked_stale_is_still_no_value() {
    let node = Node::start(|route| route.wait = Duration::from_millis(50));
    node.ask("mg k:1 v N30|md k:1 I|mg k:1 v|", "VA 0 W||HD|EN|");
}

#[test]
fn not_modified_is_no_answer_to_a_load_that_named_no_version() {
    let node = Node::start(|_| {});
    let mut reader = node.client("get k:1|");
    node.held("k:1").finds(UNCHANGED);
    node.until(|route| (route.errors, route.loads) == (1, 1));
    reader.gets("END|");
}

#[test]
fn behind_a_backlog_the_newest_load_goes_first() {
    let node = Node::start(|route| (route.origin.max_loads, route.wait) = (1, Duration::from_millis(50)));
    node.ask("get k:1|", "END|");
    node.ask("get k:2|", "END|");
    node.ask("get k:3|", "END|");
    node.ask("get k:4|", "END|");
    ["k:1", "k:4", "k:3", "k:2"].iter().for_each(|key| node.held(key).finds("v"));
}

#[test]
fn the_batch_that_closes_the_breaker_is_answered_in_full() {
    let node = Node::start(|route| route.backend = Arc::new(Batched(route.backend.clone())));
    node.open_breaker();
    // At least the time between trials.
    std::thread::sleep(Duration::from_millis(1100));
    let mut reader = node.client("get k:1 k:2|");
    node.held("k:1").finds("1");
    let rest = node.held("k:2");
    reader.gets("VALUE k:1 0 1|1|");
    // The batch must be waiting at the gate when it hears of its own success.
    std::thread::sleep(Duration::from_millis(50));
    rest.finds("2");
    reader.gets("VALUE k:2 0 1|2|END|");
}

#[test]
fn a_node_stops_cleanly_with_a_long_queue() {
    let node = Node::start(|route| route.origin.max_loads = 1);
    let keys: String = (1..16_000).map(|id| format!(" k:{id}")).collect();
    node.ask(&format!("prefetch{keys}|"), "OK|");
    let (_first, cache) = (node.held("k:1"), node.cache.clone());
    drop(node);
    assert_eq!(cache.route_reports()[0].loads, 1);
}

#[test]
fn purges_in_a_row_do_not_keep_a_preload_from_its_end() {
    /// Gives the gate's page twice.
    struct Paged(Arc<dyn Backend>);

    #[async_trait]
    impl Backend for Paged {
        async fn load(&self, request: &Request, room: &Room) -> Result<Answer, Error> {
            self.0.load(request, room).await
        }

        async fn scan(
            &self,
            scan: &Scan,
            room: &Room,
            found: &mut Found<'_>,
        ) -> Result<Option<Cursor>, Error> {
            self.0.scan(scan, room, found).await?;
            Ok(scan.after.is_none().then(|| Cursor::from_text("second".into())))
        }

        fn describe(&self, request: &Request) -> String {
            self.0.describe(request)
        }
    }

    let node =
        Node::start(|route| (route.preload, route.backend) = (true, Arc::new(Paged(route.backend.clone()))));
    for _ in 0..6 {
        let page = node.held(PAGE);
        node.ask("purge k:99|", "OK|");
        page.finds("v");
    }
    assert!(node.cache.is_ready());
    node.ask("get k:1|", "VALUE k:1 0 1|v|END|");
}

#[test]
fn a_purge_of_part_of_a_route_keeps_just_that_part_of_a_page_out() {
    let node = Node::start(|route| route.preload = true);
    let page = node.held(PAGE);
    node.ask("purge k:2|", "OK|");
    page.finds("old");
    let _again = node.held(PAGE);
    node.ask("touch k:2 0|touch k:1 0|", "NOT_FOUND|TOUCHED|");
}

#[test]
fn a_load_that_has_landed_is_not_kept_by_its_place_in_the_background_queue() {
    let node = Node::start(|route| route.origin.max_loads = 2);
    node.ask("prefetch k:1 k:2|", "OK|");
    let _first = node.held("k:1");
    let mut reader = node.client("mg k:2|delete k:2|");
    node.held("k:2").finds("v".repeat(1 << 20).leak());
    reader.gets("HD|DELETED|");
    node.until(|_| node.cache.memory().clients.held() == 0);
}

#[test]
fn replies_behind_a_slow_load_keep_a_bounded_amount_alive() {
    let node = Node::start(|_| {});
    let reader = node.client("get k:1|");
    let (_load, mut stream) = (node.held("k:1"), reader.0.get_ref());
    stream.set_write_timeout(Some(Duration::from_secs(1))).unwrap();
    let round = format!("set big 0 0 1000000\r\n{}\r\nget big\r\n", "v".repeat(1_000_000));
    let _ = (0..100).try_for_each(|_| stream.write_all(round.as_bytes()));
    let budget = &node.cache.memory().budget;
    assert!(budget.in_flight() <= budget.room(), "{}", budget.in_flight());
}

#[test]
fn a_lowered_limit_lowers_max_size() {
    let node = Node::start(|_| {});
    let mut reader = node.client("set a 0 0 1|a|cache_memlimit 8|mg k:1|get a|");
    node.held("k:1").finds("v".repeat(9 << 20).leak());
    reader.gets("STORED|OK|EN|VALUE a 0 1|a|END|");
    assert_eq!(node.cache.totals().items, 1);
}

#[test]
fn one_object_that_always_fails_does_not_stop_a_preload() {
    let node = Node::start(|route| route.preload = true);
    for _ in 0..3 {
        node.held(PAGE).finds_nothing();
        node.held("k:1").fails();
    }
    node.held("k:2").finds("v");
    node.all_held(2).into_values().for_each(|load| load.finds("v"));
    node.until(|route| route.items == 3 && node.cache.is_ready());
}

#[test]
fn queued_loads_count_against_the_budget_when_nobody_waits_for_them() {
    let node = Node::start(|route| route.origin.max_loads = 1);
    let keys: String = (0..10_000).map(|n| format!(" k:{n}")).collect();
    node.ask(&format!("prefetch{keys}|"), "OK|");
    let _first = node.held("k:0");
    assert!(node.cache.memory().used() > 10_000 * 200);
}

#[test]
fn a_load_is_answered_across_any_reload_and_stored_only_if_the_route_loads_the_same() {
    let reloads: [(fn(&Node), _); 3] = [
        (|node| node.reload(|route| route.origin.timeout *= 2), "TOUCHED|"),
        (|node| node.reload(|route| route.identity += 1), "NOT_FOUND|"),
        (|node| node.cache.set_routes(Vec::new()), "NOT_FOUND|"),
    ];
    for (reload, afterwards) in reloads {
        let node = Node::start(|route| route.origin.max_loads = 1);
        let mut reader = node.client("get k:1 k:2|");
        let load = node.held("k:1");
        reload(&node);
        load.finds("1");
        node.held("k:2").finds("2");
        reader.gets("VALUE k:1 0 1|1|VALUE k:2 0 1|2|END|");
        node.ask("touch k:1 0|", afterwards);
    }
}

#[test]
fn a_route_keeps_its_counters_even_when_it_loses_its_entries() {
    let node = Node::start(|_| {});
    node.fill("k:1", "v");
    node.ask("get k:1|", "VALUE k:1 0 1|v|END|");
    node.reload(|route| route.identity += 1);
    let route = &node.cache.route_reports()[0];
    assert_eq!((route.hits, route.misses, route.loads, route.items), (1, 1, 1, 0));
}

#[test]
fn a_node_that_was_ready_stays_ready_when_a_preload_is_added() {
    let node = Node::start(|_| {});
    node.reload(|route| route.preload = true);
    let _page = node.held(PAGE);
    assert!(node.cache.is_ready());
}

#[test]
fn while_the_feed_is_down_an_old_entry_is_revalidated_and_outlasts_a_failure() {
    let node = Node::start(|route| {
        (route.watch, route.feed_down_ttl) = (true, Duration::ZERO);
        (route.on_error, route.missing_ttl) = (OnError::Error, Some(10 * PATIENCE));
    });
    let feed = |state| node.cache.route("keys").unwrap().set_feed_state(state);
    feed(FeedState::Live);
    node.fill("k:1", "old");
    node.ask("set k:2 0 0 3|set|", "STORED|");
    let mut reader = node.client("get k:3|");
    node.held("k:3").finds_nothing();
    reader.gets("END|");
    node.ask("get k:1 k:2 k:3|", "VALUE k:1 0 3|old|VALUE k:2 0 3|set|END|");

    feed(FeedState::Down("a test".into()));
    ["k:1", "k:2", "k:3"].iter().for_each(|key| node.fill(key, "new"));
    let mut reader = node.client("get k:1|");
    node.held("k:1").fails();
    reader.gets("VALUE k:1 0 3|new|END|");
    node.reload(|route| route.wait = Duration::from_millis(10));
    node.ask("get k:2|", "VALUE k:2 0 3|new|END|");
}

#[test]
fn a_route_that_hangs_leaves_a_slot_and_a_closed_breaker_to_its_sibling() {
    let node = Node::start(|route| route.origin.max_loads = 4);
    let keys = node.cache.route("keys").unwrap().options.clone();
    let sibling = RouteOptions { name: "other".into(), key: "o:{id}".parse().unwrap(), ..keys.clone() };
    node.cache.set_routes(vec![keys, sibling]);
    let _hung = node.client("get k:1 k:2 k:3 k:4 k:5 k:6 k:7 k:8|");
    let hanging = node.all_held(3);
    node.fill("o:1", "v");

    hanging.into_values().for_each(Load::fails);
    node.all_held(3).into_values().for_each(Load::fails);
    node.until(|route| route.breaker_open);
    assert!(!node.cache.route_reports()[1].breaker_open);
}

#[test]
fn a_preload_gets_a_slot_while_reads_are_queued() {
    let node = Node::start(|route| route.origin.max_loads = 2);
    let _reader = node.client("get k:11 k:12 k:13 k:14 k:15 k:16|");
    let mut reads = node.all_held(2);
    node.reload(|route| route.preload = true);
    node.until(|route| route.preload.is_some());
    // At least the time that the preload's task takes to ask for its slot.
    std::thread::sleep(Duration::from_millis(500));
    reads.remove("k:11").unwrap().finds("v");
    node.held(PAGE);
}
