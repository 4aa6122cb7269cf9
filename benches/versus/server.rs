//! Starts either server on its own cores, and reads what it has used from `/proc`.

use std::fs;
use std::io::{BufRead, BufReader, Write};
use std::net::{Ipv4Addr, SocketAddr, TcpListener};
use std::ops::{Range, RangeInclusive};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use nix::sched::{CpuSet, sched_getaffinity, sched_setaffinity};
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use nix::sys::signal::{Signal, kill};
use nix::unistd::{Pid, Uid};
use socket2::SockAddr;
use tempfile::TempDir;

use crate::conversation::Protocol;
use crate::data::{Id, KEY_PREFIX};
use crate::load::Load;
use crate::stream::{Endpoint, PATIENCE};

#[derive(Clone, Copy)]
pub enum Transport {
    Tcp,
    Tls,
    Unix,
}

/// What a scenario asks of the server.
#[derive(Clone, Copy)]
pub struct Setup {
    pub memory_mib: usize,
    pub threads: usize,
    pub max_connections: usize,
    pub transport: Transport,
    /// Larder only: how many routes there are. Every key matches one of them.
    pub routes: usize,
    /// Larder only: the routes are published on a gateway.
    pub gateway: bool,
    /// For Larder only.
    pub compress: bool,
    /// Larder only.
    pub eviction: Option<&'static str>,
    /// memcached only: start with the hash table that it would have grown for this many items. It doubles
    /// the table at most once a second, so straight after a quick fill it would be unfairly slow.
    pub expected_items: Id,
}

impl Setup {
    pub const fn with_memory(memory_mib: usize) -> Self {
        let transport = Transport::Tcp;
        Setup {
            memory_mib,
            threads: 1,
            max_connections: 1024,
            transport,
            routes: 0,
            gateway: false,
            compress: false,
            eviction: None,
            expected_items: 0,
        }
    }
}

pub struct Contender {
    pub name: &'static str,
    binary: PathBuf,
    is_larder: bool,
    /// The load runs on the first and the server on as many of the others as it has threads.
    cores: Vec<usize>,
}

/// Larder, then memcached. Every pair of figures comes in this order.
pub type Contenders = [Contender; 2];

/// Measures Larder, then memcached.
pub fn each<'a, T>(
    contenders: &'a Contenders,
    mut measure: impl FnMut(&'a Contender) -> Result<T>,
) -> Result<[T; 2]> {
    let [larder, memcached] = contenders;
    Ok([measure(larder).context(larder.name)?, measure(memcached).context(memcached.name)?])
}

impl Contender {
    pub fn pair(larder: PathBuf, memcached: PathBuf) -> Result<Contenders> {
        let allowed = sched_getaffinity(Pid::from_raw(0))?;
        let cores: Vec<_> = (0..CpuSet::count()).filter(|&core| allowed.is_set(core) == Ok(true)).collect();
        ensure!(cores.len() >= 2, "the server and the load need a core each");
        let (_, most_files) = getrlimit(Resource::RLIMIT_NOFILE)?;
        setrlimit(Resource::RLIMIT_NOFILE, most_files, most_files)?;
        // A server runs in a folder of its own. A bare name is left to be found on `PATH`.
        let [larder, memcached] = [larder, memcached].map(|binary| binary.canonicalize().unwrap_or(binary));
        Ok([
            Contender { name: "Larder", binary: larder, is_larder: true, cores: cores.clone() },
            Contender { name: "memcached", binary: memcached, is_larder: false, cores },
        ])
    }

    pub fn start(&self, setup: Setup) -> Result<Server> {
        let folder = TempDir::new()?;
        let mut command = Command::new(&self.binary);
        command.current_dir(&folder).stdin(Stdio::null()).stdout(Stdio::null());
        command.stderr(fs::File::create(folder.path().join("log"))?);
        for (flag, number) in [("-m", setup.memory_mib), ("-t", setup.threads), ("-c", setup.max_connections)]
        {
            command.args([flag, &number.to_string()]);
        }
        if Uid::effective().is_root() {
            command.args(["-u", "root"]);
        }
        command.args(setup.compress.then_some("--compress"));
        if let Some(policy) = setup.eviction {
            command.args(["--eviction", policy]);
        }
        if setup.routes > 0 && self.is_larder {
            let mut config = "[backend.files]\ntype = 'directory'\npath = '.'\n".to_owned();
            for n in 0..setup.routes {
                let prefix = if n == 0 { KEY_PREFIX.into() } else { format!("bench:other{n}:") };
                config += &format!("[route.r{n}]\nkey = '{prefix}{{name}}'\nbackend = 'files'\nttl = '1h'\n");
                config += &format!("publish = {}\n", setup.gateway);
            }
            fs::write(folder.path().join("larder.toml"), config)?;
            command.args(["--config", "larder.toml"]);
        }
        if setup.expected_items > 0 && !self.is_larder {
            let buckets = (setup.expected_items / 3 * 2).next_power_of_two();
            command.args(["-o", &format!("hashpower={}", buckets.ilog2().max(16))]);
        }
        let gateway = (setup.gateway && self.is_larder).then(free_address).transpose()?;
        command.args(gateway.map(|address| format!("--gateway={address}")));
        let gateway = gateway.map(|address| Endpoint::plain(address.into()));
        let endpoint = listen(&mut command, setup.transport, folder.path())?;

        // A child starts on its parent's cores.
        pin(self.cores[1..].iter().take(setup.threads))?;
        let process = command.spawn().with_context(|| format!("cannot run {}", self.binary.display()))?;
        pin(&self.cores[..1])?;
        let mut server = Server { process, endpoint, gateway, folder };
        server.wait_until_listening()?;
        Ok(server)
    }
}

fn pin<'a>(cores: impl IntoIterator<Item = &'a usize>) -> Result<()> {
    let mut set = CpuSet::new();
    cores.into_iter().try_for_each(|&core| set.set(core))?;
    Ok(sched_setaffinity(Pid::from_raw(0), &set)?)
}

fn free_address() -> Result<SocketAddr> {
    Ok(TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?.local_addr()?)
}

fn listen(command: &mut Command, transport: Transport, folder: &Path) -> Result<Endpoint> {
    if let Transport::Unix = transport {
        let path = folder.join("socket");
        command.arg("-s").arg(&path);
        return Ok(Endpoint::plain(SockAddr::unix(path)?));
    }
    let address = free_address()?;
    command.args(["-l", "127.0.0.1", "-p", &address.port().to_string()]);
    if let Transport::Tcp = transport {
        return Ok(Endpoint::plain(address.into()));
    }
    let request = "req -x509 -newkey rsa:2048 -nodes -keyout key.pem -out cert.pem -subj /CN=bench \
                   -addext subjectAltName=IP:127.0.0.1 -addext basicConstraints=critical,CA:FALSE";
    output_of(Command::new("openssl").args(request.split_whitespace()).current_dir(folder))?;
    command.args(["-Z", "-o", "ssl_chain_cert=cert.pem,ssl_key=key.pem"]);
    Endpoint::tls(address.into(), &folder.join("cert.pem"))
}

fn output_of(command: &mut Command) -> Result<String> {
    let output = command.output().with_context(|| format!("cannot run {command:?}"))?;
    ensure!(output.status.success(), "{command:?}: {}", String::from_utf8_lossy(&output.stderr));
    Ok(String::from_utf8(output.stdout)?)
}

/// The value on the line that starts with `name`, in a file of `/proc`.
fn proc_field(path: &str, name: &str) -> Result<String> {
    let text = fs::read_to_string(path)?;
    let value = text.lines().find_map(|line| Some(line.strip_prefix(name)?.split_once(':')?.1.trim()));
    Ok(value.with_context(|| format!("no {name} in {path}"))?.to_owned())
}

/// One line that names the versions and the hardware.
pub fn describe(contenders: &Contenders) -> Result<String> {
    let [larder, memcached] =
        each(contenders, |contender| output_of(Command::new(&contender.binary).arg("-V")))?;
    let processor = proc_field("/proc/cpuinfo", "model name").unwrap_or(std::env::consts::ARCH.into());
    Ok(format!(
        "{} against {}, on {} cores of {processor}, Linux {}. A ratio above 1 is in Larder's favour.",
        larder.trim(),
        memcached.trim(),
        contenders[0].cores.len(),
        fs::read_to_string("/proc/sys/kernel/osrelease")?.trim(),
    ))
}

pub struct Server {
    process: Child,
    pub endpoint: Endpoint,
    pub gateway: Option<Endpoint>,
    folder: TempDir,
}

impl Server {
    fn wait_until_listening(&mut self) -> Result<()> {
        let start = Instant::now();
        while let Err(error) = self.ask("version", "VERSION") {
            if let Some(status) = self.process.try_wait()? {
                bail!("it did not start ({status})");
            }
            ensure!(start.elapsed() < PATIENCE, error);
            std::thread::sleep(Duration::from_millis(5));
        }
        Ok(())
    }

    /// Sends a command on a new connection, and returns what follows `start` on the first line that has it.
    pub fn ask(&self, command: &str, start: &str) -> Result<String> {
        let mut stream = self.endpoint.connect()?;
        stream.write_all(format!("{command}\r\n").as_bytes())?;
        for line in BufReader::new(stream).lines() {
            let line = line?;
            ensure!(!line.contains("ERROR") && line != "END", "`{command}` answered {line}, with no {start}");
            if let Some(rest) = line.strip_prefix(start) {
                return Ok(rest.trim().to_owned());
            }
        }
        bail!("`{command}` closed the connection")
    }

    pub fn stat(&self, name: &str) -> Result<u64> {
        Ok(self.ask("stats", &format!("STAT {name} "))?.parse()?)
    }

    /// A text load for work that is not timed. Its second connection keeps the server busy between batches.
    pub fn bulk_load(&self, sizes: RangeInclusive<usize>) -> Result<Load> {
        Load::connect(&self.endpoint, 2, Protocol::Text, sizes)
    }

    pub fn fill(&self, ids: Range<Id>, sizes: RangeInclusive<usize>, ttl: u32) -> Result<()> {
        let mut random = fastrand::Rng::with_seed(2);
        self.bulk_load(sizes.clone())?.for_each(ids, |conversation, id| {
            conversation.set_quietly(id, random.usize(sizes.clone()), ttl)
        })?;
        Ok(())
    }

    /// Gives the server up to a second to finish what a fill left for its background threads.
    pub fn rest(&self) -> Result<()> {
        const STEP: Duration = Duration::from_millis(50);
        for _ in 0..20 {
            let before = self.cpu_time()?;
            std::thread::sleep(STEP);
            if self.cpu_time()? - before < STEP / 20 {
                break;
            }
        }
        Ok(())
    }

    /// The time that all its threads have spent running, in the kernel too.
    pub fn cpu_time(&self) -> Result<Duration> {
        let mut total = Duration::ZERO;
        for task in fs::read_dir(format!("/proc/{}/task", self.process.id()))? {
            let fields = fs::read_to_string(task?.path().join("schedstat"))?;
            total += Duration::from_nanos(fields.split(' ').next().unwrap_or_default().parse()?);
        }
        Ok(total)
    }

    pub fn peak_rss_mib(&self) -> Result<f64> {
        let peak = proc_field(&format!("/proc/{}/status", self.process.id()), "VmHWM")?;
        Ok(peak.trim_end_matches(" kB").parse::<f64>()? / 1024.0)
    }

    /// Freezes the server while the other takes its turn. Background work that it has put off then falls
    /// in its own next turn, where it is counted.
    pub fn pause(&self) -> Result<()> {
        self.signal(Signal::SIGSTOP)
    }

    pub fn resume(&self) -> Result<()> {
        self.signal(Signal::SIGCONT)
    }

    fn signal(&self, signal: Signal) -> Result<()> {
        Ok(kill(Pid::from_raw(self.process.id() as i32), signal)?)
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        if let Ok(Some(status)) = self.process.try_wait() {
            let log = fs::read_to_string(self.folder.path().join("log")).unwrap_or_default();
            eprintln!("the server ended by itself ({status}):\n{log}");
        }
        let _ = self.process.kill();
        let _ = self.process.wait();
    }
}
