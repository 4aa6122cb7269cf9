//! What a session answers, and what it holds meanwhile.

use std::{fs, iter};

use bytes::Buf;
use fastrand::Rng;

use super::driver::{Driver, assert_cuts_do_not_matter};
use super::*;

const MIB: usize = 1 << 20;

impl Driver {
    fn ask(&mut self, input: impl AsRef<[u8]>) -> String {
        String::from_utf8_lossy(&self.converse(input.as_ref(), || 16 << 10)).into()
    }
}

fn set(key: &str, len: usize) -> String {
    let value: String = iter::repeat_with(|| "0123456789abcdefg".chars()).flatten().take(len).collect();
    format!("set {key} 0 0 {len}\r\n{value}\r\n")
}

/// Commands of every size, of which some are damaged.
fn text_script(rng: &mut Rng) -> Vec<u8> {
    let mut script = Vec::new();
    for _ in 0..30 {
        let longest = [9, 9000, 40_000][rng.usize(..3)];
        let (key, len) = (rng.u8(..4), rng.usize(..=longest));
        let mut command = match rng.u8(..10) {
            0..3 => set(&format!("k{key}"), len),
            3 => set(&format!("k{key}"), len).replacen("set", "append", 1),
            4 => format!("ms k{key} {len} c\r\n{}\r\n", "m".repeat(len)),
            5 => format!("gets{}\r\n", " k0 k1 k2 k3".repeat(rng.usize(1..12))),
            6 => format!("get{} k{key}\r\n", " missing".repeat(len / 4)),
            7 => format!("mg k{key} v s\r\nmn\r\n"),
            8 => format!("delete k{key}\r\nincr k{key} 1\r\n"),
            _ => format!("version\r\nkeys k{key}\r\n"),
        }
        .into_bytes();
        if rng.u8(..20) == 0 {
            let at = rng.usize(..command.len().min(20));
            command[at] = rng.choice(*b" \n0x").unwrap();
        }
        script.extend(command);
    }
    script
}

#[test]
fn replies_do_not_depend_on_how_reads_and_writes_are_cut() {
    let mut rng = Rng::with_seed(12);
    for _ in 0..40 {
        assert_cuts_do_not_matter(&text_script(&mut rng), rng.u64(..));
    }
}

#[test]
fn nor_do_the_replies_to_binary_packets_however_damaged() {
    let mut rng = Rng::with_seed(13);
    let seed = fs::read(concat!(env!("CARGO_MANIFEST_DIR"), "/fuzz/seeds/binary/items")).unwrap();
    for damage in 0..100 {
        // A seed's first byte is for the fuzzer.
        let mut script = seed[1..].to_vec();
        for _ in 0..damage % 3 {
            let at = rng.usize(1..script.len());
            script[at] = rng.u8(..0x10);
        }
        assert_cuts_do_not_matter(&script, rng.u64(..));
    }
}

#[test]
fn a_hit_allocates_nothing_from_the_bytes_read_to_the_bytes_to_send() {
    let mut driver = Driver::new();
    driver.ask(set("small", 100) + &set("large", 100_000));
    // Now and then a read is sampled for `stats hotkeys`, which keeps a copy of its key.
    driver.session.reads_until_sample = u32::MAX;
    let mut hit = || {
        driver.round(&mut &b"get small large\r\nmg small v f t\r\ngets small\r\n"[..], usize::MAX);
        assert!(driver.out.remaining() > 100_300);
        driver.out.advance(driver.out.remaining());
    };
    // The worker's buffer grows once.
    hit();
    assert_eq!(allocation_counter::measure(hit).count_total, 0);
}

#[test]
fn an_upload_waits_for_room_unread_and_then_goes_on() {
    let mut driver = Driver::new();
    let (crowd, upload) = (driver.memory().clients.charge(60 * MIB), set("key", 100_000));
    let (start, rest) = upload.split_at(1000);
    assert_eq!(driver.ask(set("small", 8000) + start), "STORED\r\n");
    assert_eq!((driver.session.awaited(), driver.session.wants_input()), (Awaited::Room, false));
    drop(crowd);
    assert_eq!(driver.ask(""), "");
    assert_eq!(driver.session.awaited(), Awaited::Upload);
    assert_eq!(driver.ask(rest), "STORED\r\n");
    assert_eq!((driver.session.awaited(), driver.session.footprint()), (Awaited::Command, 0));
}

#[test]
fn an_upload_that_is_dropped_anywhere_is_read_to_its_end_and_refused() {
    let upload = set("key", 100_000);
    for (crowd, at) in [(60 * MIB, 30), (0, 30), (0, 50_000), (0, upload.len() - 2), (0, upload.len() - 1)] {
        let mut driver = Driver::new();
        let _crowd = driver.memory().clients.charge(crowd);
        assert_eq!(driver.ask(set("key", 3) + &upload[..at]), "STORED\r\n");
        driver.session.drop_upload();
        assert_eq!((driver.memory().budget.in_flight(), driver.session.awaited()), (crowd, Awaited::Command));
        let replies = driver.ask(format!("{}get key\r\n", &upload[at..]));
        assert_eq!(replies, "SERVER_ERROR out of memory storing object\r\nEND\r\n");
    }
}

#[test]
fn a_connection_whose_last_upload_arrived_does_not_queue_with_strangers() {
    let (mut driver, upload) = (Driver::new(), set("key", 100_000));
    let (start, rest) = upload.split_at(1000);
    assert_eq!(driver.ask(&upload), "STORED\r\n");
    let _crowd: Vec<_> = (0..900).map(|_| driver.context.claimant.reserve(100_000)).collect();
    // Without these, the room of a value that is removed would go to the newest in the queue.
    let _replies = driver.memory().clients.charge(MIB);
    assert_eq!(driver.ask(&upload), "STORED\r\n");
    driver.ask(start);
    driver.session.drop_upload();
    assert_eq!(driver.ask(rest), "SERVER_ERROR out of memory storing object\r\n");
    driver.ask(start);
    assert_eq!(driver.session.awaited(), Awaited::Room);
}

#[test]
fn an_upload_that_waits_can_tell_that_its_queue_moves() {
    let mut driver = Driver::new();
    let mut crowd: Vec<_> = (0..900).map(|_| driver.context.claimant.reserve(100_000)).collect();
    driver.ask(&set("key", 100_000)[..1000]);
    let _later: Vec<_> = (0..9).map(|_| driver.context.claimant.reserve(100_000)).collect();
    let turns = driver.session.turns_in_queue();
    drop(crowd.remove(0));
    driver.ask("");
    assert_eq!((driver.session.awaited(), driver.session.turns_in_queue()), (Awaited::Room, turns + 1));
}

#[test]
fn a_line_that_outgrows_the_room_is_skipped_and_refused() {
    let mut driver = Driver::new();
    let line = format!("get{}\r\nmn\r\n", " key".repeat(300_000));
    assert_eq!(driver.ask(&line), "END\r\nMN\r\n");
    let _crowd = driver.memory().clients.charge(59 * MIB);
    assert_eq!(driver.ask(&line), "SERVER_ERROR out of memory reading request\r\nMN\r\n");
}

#[test]
fn a_small_command_behind_a_long_line_is_not_taken_for_an_upload() {
    for keys in 5000..5000 + BATCH {
        let mut driver = Driver::new();
        driver.allowance = 1;
        assert_eq!(driver.ask(format!("get{}\r\nset key 0 0 2\r\nv", " key".repeat(keys))), "END\r\n");
        assert_eq!((driver.session.awaited(), driver.memory().budget.in_flight()), (Awaited::Command, 0));
    }
}

#[test]
fn a_round_ends_with_the_reply_that_reaches_its_allowance() {
    let mut driver = Driver::new();
    driver.allowance = 4096;
    driver.ask(set("key", 3000));
    driver.round(&mut format!("get{}\r\n", " key".repeat(100)).as_bytes(), usize::MAX);
    assert_eq!((driver.out.remaining() / 3000, driver.next), (2, Next::Continue));
}
