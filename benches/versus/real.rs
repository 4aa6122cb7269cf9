//! Real values, with and without compression: how many each server holds, what a hit and a write cost, and
//! how many reads miss.

use std::fs;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use fastrand::Rng;

use crate::chart::Bar;
use crate::conversation::{Conversation, Protocol};
use crate::data::{Id, KEY_LEN, MAX_VALUE, Samples};
use crate::load::Load;
use crate::replay::read_through;
use crate::report::{Report, count, median};
use crate::server::{Contender, Contenders, Server, Setup};

const MEMORY_MIB: usize = 64;
const PLAIN: Setup = Setup::with_memory(MEMORY_MIB);
const COMPRESSING: Setup = Setup { compress: true, ..PLAIN };
/// Bytes of values a second, when filling a server that compresses.
const WRITE_RATE: f64 = 20e6;
const TURN: Duration = Duration::from_millis(300);

#[derive(clap::Args)]
#[group(id = "real")]
pub struct Options {
    /// A folder of `.bin.xz` files of real values, each after its length in 32 bits, little-endian
    #[arg(long, env = "VALUES")]
    values: Option<PathBuf>,
    /// `-m` for the density of real values
    #[arg(long, default_value_t = 256)]
    values_memory: usize,
}

/// A file is xz over values, each after its length in 32 bits, little-endian.
fn read_samples(path: &Path) -> Result<Samples> {
    let mut bytes = Vec::new();
    lzma_rs::xz_decompress(&mut fs::read(path)?.as_slice(), &mut bytes)?;
    let (mut rest, mut values) = (&*bytes.leak(), Vec::new());
    while let Some((len, after)) = rest.split_first_chunk() {
        let value;
        (value, rest) =
            after.split_at_checked(u32::from_le_bytes(*len) as usize).context("the file is cut short")?;
        values.push(value);
    }
    ensure!(!values.is_empty(), "the file is empty");
    Ok(Samples(values.leak()))
}

fn random_samples(len: usize) -> Samples {
    let mut random = Rng::with_seed(8);
    let mut value = || &*std::iter::repeat_with(|| random.u8(..)).take(len).collect::<Vec<_>>().leak();
    Samples((0..(8 << 20) / len).map(|_| value()).collect::<Vec<_>>().leak())
}

fn connect(server: &Server, connections: usize, samples: Samples) -> Result<Load> {
    Ok(Load::connect(&server.endpoint, connections, Protocol::Text, 0..=MAX_VALUE)?.with_samples(samples))
}

/// A server that has been written to until it had evicted a quarter of what it holds.
struct Full {
    server: Server,
    samples: Samples,
    written: Id,
    items: Id,
}

impl Full {
    fn new(contender: &Contender, setup: Setup, samples: Samples) -> Result<Full> {
        let server = contender.start(setup)?;
        let (mut load, step) = (connect(&server, 2, samples)?, (256 << 10) / samples.mean_len() as Id + 1);
        let (start, mut written) = (Instant::now(), 0);
        while server.stat("evictions")? * 4 <= server.stat("curr_items")? {
            load.for_each(written..written + step, |conversation, id| {
                conversation.set_quietly(id, samples.of(id).len(), 0)
            })?;
            written += step;
            if setup.compress {
                let due =
                    Duration::from_secs_f64(f64::from(written) * samples.mean_len() as f64 / WRITE_RATE);
                std::thread::sleep(due.saturating_sub(start.elapsed()));
            }
        }
        let items = load.count_hits(0..written)? as Id;
        server.rest()?;
        Ok(Full { server, samples, written, items })
    }

    fn bytes_an_item(&self) -> Result<f64> {
        Ok(self.server.peak_rss_mib()? * f64::from(1 << 20) / f64::from(self.items))
    }

    /// The server's CPU nanoseconds for a key, over one turn.
    fn cost(&self, mut batch: impl FnMut(&mut Conversation)) -> Result<f64> {
        let mut load = connect(&self.server, 16, self.samples)?;
        let (cpu_before, start) = (self.server.cpu_time()?, Instant::now());
        let tally =
            load.closed_loop(|conversation| _ = (start.elapsed() < TURN).then(|| batch(conversation)))?;
        ensure!(
            tally.missed.len() as u64 * 100 <= tally.keys,
            "{} of {} keys were missing",
            tally.missed.len(),
            tally.keys
        );
        self.server.rest()?;
        Ok((self.server.cpu_time()? - cpu_before).as_nanos() as f64 / tally.keys as f64)
    }

    fn hit_cost(&mut self, random: &mut Rng) -> Result<f64> {
        let ids = self.written - self.items / 2..self.written;
        self.cost(|conversation| conversation.get_many((0..32).map(|_| random.u32(ids.clone()))))
    }

    fn write_cost(&mut self) -> Result<f64> {
        let mut ids = self.written..;
        let cost = self.cost(|conversation| {
            ids.by_ref().take(16).for_each(|id| conversation.set(id, self.samples.of(id).len(), 0))
        });
        self.written = ids.start;
        cost
    }
}

/// The median of each server's turns.
fn take_turns(
    servers: &mut [Full],
    rounds: u8,
    mut turn: impl FnMut(&mut Full) -> Result<f64>,
) -> Result<Vec<f64>> {
    let turns: Vec<Vec<f64>> =
        (0..rounds).map(|_| servers.iter_mut().map(&mut turn).collect()).collect::<Result<_>>()?;
    Ok((0..servers.len()).map(|server| median(turns.iter().map(|round| round[server]))).collect())
}

/// The percentage of reads that miss, once warm. Keys follow Zipf's law, over values of eight times `-m`.
fn misses(contender: &Contender, setup: Setup, samples: Samples) -> Result<f64> {
    let server = contender.start(setup)?;
    let keys = 8 * (MEMORY_MIB << 20) / (KEY_LEN + samples.mean_len());
    let (mut load, mut random) = (connect(&server, 1, samples)?, Rng::with_seed(9));
    let mut read = |reads| {
        let ids = std::iter::repeat_with(|| (keys as f64).powf(random.f64()) as Id).take(reads);
        anyhow::Ok(
            100.0 * read_through(&mut load, ids, |id| samples.of(id).len())?.reads as f64 / reads as f64,
        )
    };
    read(2 * keys)?;
    read(keys / 2)
}

pub fn run(
    report: &mut Report,
    [larder, memcached]: &Contenders,
    Options { values: folder, values_memory }: &Options,
    rounds: u8,
) -> Result<()> {
    report.table(
        "Random values, which do not shrink: CPU ns for an evicting set",
        "Larder | With --compress | Change | Items",
    );
    for len in [100, 1_000, 100_000, 180_000] {
        report.row(&format!("real/random/{len}b"), |_| {
            let samples = random_samples(len);
            let mut servers = [Full::new(larder, PLAIN, samples)?, Full::new(larder, COMPRESSING, samples)?];
            let cost = take_turns(&mut servers, rounds, Full::write_cost)?;
            let items = f64::from(servers[1].items) / f64::from(servers[0].items);
            let [change, items] = [cost[1] / cost[0], items].map(|ratio| 100.0 * (ratio - 1.0));
            Ok(format!("{} | {} | {change:+.1}% | {items:+.1}%", count(cost[0]), count(cost[1])))
        });
    }

    let Some(folder) = folder else { return Ok(()) };
    let mut sets: Vec<(String, PathBuf)> = Vec::new();
    for entry in fs::read_dir(folder).with_context(|| folder.display().to_string())? {
        let entry = entry?;
        sets.extend(
            entry
                .file_name()
                .to_string_lossy()
                .strip_suffix(".bin.xz")
                .map(|name| (name.into(), entry.path())),
        );
    }
    sets.sort();
    let setups = [(memcached, PLAIN), (larder, PLAIN), (larder, COMPRESSING)];
    report.table(
        &format!("Real values at -m {values_memory}: memcached; Larder; Larder with --compress"),
        "Mean size | Bytes of peak RSS an item | Items per byte, against memcached | CPU ns for a hit, 32 keys a get",
    );
    for (name, path) in &sets {
        report.row(&format!("real/density/{name}"), |bars| {
            let (samples, mut random) = (read_samples(path)?, Rng::with_seed(7));
            let mut servers: Vec<Full> = setups
                .iter()
                .map(|&(contender, setup)| {
                    Full::new(contender, Setup { memory_mib: *values_memory, ..setup }, samples)
                })
                .collect::<Result<_>>()?;
            let bytes: Vec<f64> = servers.iter().map(Full::bytes_an_item).collect::<Result<_>>()?;
            let hits = take_turns(&mut servers, rounds, |server| server.hit_cost(&mut random))?;
            let (plain, ratio) = (bytes[0] / bytes[1], bytes[0] / bytes[2]);
            bars.push(Bar {
                measure: "Items per byte of memory",
                label: format!("{name}, with compression"),
                ratio,
            });
            let [bytes, hits] =
                [bytes, hits].map(|figures| figures.into_iter().map(count).collect::<Vec<_>>().join("; "));
            Ok(format!("{} B | {bytes} | {plain:.2}; **{ratio:.2}** | {hits}", samples.mean_len()))
        });
    }
    report.table(
        &format!("Reads missed at -m {MEMORY_MIB}, of keys that follow Zipf's law"),
        "memcached | Larder | With --compress",
    );
    for (name, path) in &sets {
        report.row(&format!("real/misses/{name}"), |_| {
            let samples = read_samples(path)?;
            let cells = setups
                .iter()
                .map(|&(contender, setup)| Ok(format!("{:.1}%", misses(contender, setup, samples)?)));
            Ok(cells.collect::<Result<Vec<_>>>()?.join(" | "))
        });
    }
    Ok(())
}
