//! Hit ratios: traces replayed as "get, then set on a miss", and keys that are written once and read once.

use std::collections::{HashMap, VecDeque};
use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use itertools::Itertools;

use crate::data::{Id, MAX_VALUE};
use crate::load::Load;
use crate::report::Report;
use crate::server::{Contender, Contenders, Setup, each};

/// Reads sent together. A miss is set at most this many reads late, which is nothing beside a cache's size.
const WINDOW: usize = 16;
/// For traces that have no sizes and were given none.
const DEFAULT_SIZE: usize = 4_000;
const OTHER_POLICIES: [&str; 3] = ["lfu", "fifo", "ttl"];

#[derive(clap::Args)]
pub struct Options {
    /// A folder of `.txt` or `.txt.xz` traces, with one read a line: `key` or `key size`
    #[arg(long, env = "TRACES")]
    traces: Option<PathBuf>,
    /// Value sizes by trace: `web=32000` for bytes, `tweets=x20` to scale the trace's own
    #[arg(long, env = "TRACE_SIZES", value_delimiter = ',', value_parser = parse_sizing)]
    trace_sizes: Vec<(String, Sizing)>,
    /// `-m` for the hit ratio scenarios
    #[arg(long, default_value_t = 64)]
    trace_memory: usize,
    /// Replay the traces under Larder's other eviction policies too
    #[arg(long)]
    all_policies: bool,
}

#[derive(Clone, Copy)]
enum Sizing {
    Bytes(usize),
    Times(usize),
}

fn parse_sizing(text: &str) -> Result<(String, Sizing)> {
    let (name, size) = text.split_once('=').context("expected NAME=BYTES or NAME=xFACTOR")?;
    let sizing = match size.strip_prefix('x') {
        Some(factor) => Sizing::Times(factor.parse()?),
        None => Sizing::Bytes(size.parse()?),
    };
    Ok((name.to_owned(), sizing))
}

struct Trace {
    reads: Vec<Id>,
    /// By id. A key keeps the size that it first had.
    sizes: Vec<usize>,
}

impl Trace {
    fn read(path: &Path, sizing: Sizing) -> Result<Self> {
        let mut bytes = fs::read(path)?;
        if path.extension().is_some_and(|extension| extension == "xz") {
            let packed = std::mem::take(&mut bytes);
            lzma_rs::xz_decompress(&mut packed.as_slice(), &mut bytes)?;
        }
        let mut trace = Trace { reads: Vec::new(), sizes: Vec::new() };
        let mut ids = HashMap::new();
        for line in str::from_utf8(&bytes)?.lines() {
            let mut fields = line.split_whitespace();
            let Some(key) = fields.next() else { continue };
            let size = match (sizing, fields.next()) {
                (Sizing::Bytes(size), _) => size,
                (Sizing::Times(factor), None) => factor * DEFAULT_SIZE,
                (Sizing::Times(factor), Some(size)) => {
                    factor * size.parse::<usize>().with_context(|| format!("the size in {line:?}"))?
                }
            };
            trace.reads.push(*ids.entry(key).or_insert_with(|| {
                trace.sizes.push(size.min(MAX_VALUE));
                trace.sizes.len() as Id - 1
            }));
        }
        ensure!(!trace.reads.is_empty(), "the trace is empty");
        Ok(trace)
    }

    /// The percentages of reads and of bytes that miss, cold misses included.
    fn replay(&self, contender: &Contender, setup: Setup) -> Result<[f64; 2]> {
        let server = contender.start(setup)?;
        let size_of = |id: Id| self.sizes[id as usize];
        let missed =
            read_through(&mut server.bulk_load(0..=MAX_VALUE)?, self.reads.iter().copied(), size_of)?;
        let bytes: usize = self.reads.iter().copied().map(size_of).sum();
        Ok([percent(missed.reads, self.reads.len()), percent(missed.bytes, bytes)])
    }
}

fn percent(part: usize, whole: usize) -> f64 {
    100.0 * part as f64 / whole as f64
}

#[derive(Default)]
pub struct Missed {
    pub reads: usize,
    pub bytes: usize,
}

/// Reads each key and sets those that miss, as an application would.
pub fn read_through(
    load: &mut Load,
    mut reads: impl Iterator<Item = Id>,
    size_of: impl Fn(Id) -> usize,
) -> Result<Missed> {
    let mut missed = Missed::default();
    let (mut window, mut to_set) = (VecDeque::new(), Vec::new());
    loop {
        window.extend(reads.by_ref().take(WINDOW - window.len()));
        let finished = window.is_empty();
        let tally = load.exchange(|conversation| {
            to_set.drain(..).for_each(|id| conversation.set_quietly(id, size_of(id), 0));
            if finished { conversation.fence() } else { conversation.get_many(window.drain(..)) }
        })?;
        if finished {
            return Ok(missed);
        }
        for id in tally.missed {
            if to_set.contains(&id) {
                // One at a time, this read would have come after the set. So it goes again.
                window.push_back(id);
            } else {
                to_set.push(id);
                missed.reads += 1;
                missed.bytes += size_of(id);
            }
        }
    }
}

/// The percentage of misses when each key is read once, half a cache of writes after its own.
/// Misses that come before a key's write are not counted.
fn read_once(contender: &Contender, setup: Setup, size: usize, misses_first: bool) -> Result<f64> {
    /// The key, and about what memcached adds to an item.
    const OVERHEAD: usize = 80;
    let lag = ((setup.memory_mib << 20) / 2 / (size + OVERHEAD)) as Id;
    let reads = lag * 10;
    let server = contender.start(setup)?;
    server.fill(0..lag, size..=size, 0)?;
    let tally = server.bulk_load(size..=size)?.for_each(0..reads, |conversation, id| {
        if misses_first {
            conversation.get(id + lag);
        }
        conversation.set_quietly(id + lag, size, 0);
        conversation.get(id);
    })?;
    let expected = if misses_first { reads as usize } else { 0 };
    Ok(percent(tally.missed.len() - expected, reads as usize))
}

/// The traces of a folder, by name.
fn find_traces(folder: &Path) -> Result<Vec<(String, PathBuf)>> {
    let mut traces = Vec::new();
    for entry in fs::read_dir(folder).with_context(|| folder.display().to_string())? {
        let entry = entry?;
        if let Some(name) = entry.file_name().to_string_lossy().trim_end_matches(".xz").strip_suffix(".txt") {
            traces.push((name.to_owned(), entry.path()));
        }
    }
    ensure!(!traces.is_empty(), "{} has no .txt or .txt.xz file", folder.display());
    traces.sort();
    Ok(traces)
}

pub fn run(report: &mut Report, contenders: &Contenders, options: &Options) -> Result<()> {
    let setup = Setup::with_memory(options.trace_memory);
    let title = format!("Keys written once and read once, half of -m {} later", setup.memory_mib);
    report.table(&title, "Larder misses | memcached");
    for ((name, misses_first), size) in
        [("once", false), ("once-after-miss", true)].into_iter().cartesian_product([100, 1_000, 30_000])
    {
        report.row(&format!("hits/{name}/{size}b"), |_| {
            let [ours, theirs] =
                each(contenders, |contender| read_once(contender, setup, size, misses_first))?;
            Ok(format!("{ours:.1}% | {theirs:.1}%"))
        });
    }

    let Some(folder) = &options.traces else { return Ok(()) };
    let traces = find_traces(folder)?;
    for (name, _) in &options.trace_sizes {
        ensure!(traces.iter().any(|trace| trace.0 == *name), "{} has no trace {name}", folder.display());
    }
    let policies = if options.all_policies { &OTHER_POLICIES[..] } else { &[] };
    report.table(
        &format!("Traces at -m {}: reads missed (bytes missed)", setup.memory_mib),
        &["Larder | memcached | Fewer misses"].iter().chain(policies).join(" | "),
    );
    let show = |[reads, bytes]: [f64; 2]| format!("{reads:.2}% ({bytes:.2}%)");
    let mut cuts = Vec::new();
    for (name, path) in traces {
        report.row(&format!("hits/trace/{name}"), |_| {
            let sizing = options.trace_sizes.iter().find(|given| given.0 == name);
            let trace = Trace::read(&path, sizing.map_or(Sizing::Times(1), |given| given.1))?;
            let [ours, theirs] = each(contenders, |contender| trace.replay(contender, setup))?;
            let cut = 100.0 * (1.0 - ours[0] / theirs[0]);
            cuts.push(cut);
            let mut cells = vec![show(ours), show(theirs), format!("**{cut:.1}%**")];
            for policy in policies {
                cells.push(show(trace.replay(&contenders[0], Setup { eviction: Some(policy), ..setup })?));
            }
            Ok(cells.join(" | "))
        });
    }
    if cuts.len() > 1 {
        println!("| mean | | | **{:.1}%** |", cuts.iter().sum::<f64>() / cuts.len() as f64);
    }
    Ok(())
}
