//! Replays lines that were damaged at random. `FUZZ_ROUNDS` and `FUZZ_SEED` make a longer or a
//! different run.

use clap::Parser as _;
use fastrand::Rng;

use super::formats::Parser;
use super::formats::tests::SAMPLES;
use super::*;

const RULES: &str = r#"
domain: d
gate:
  descriptors:
    - [{key: ip, from: client_ip}, {key: path, from: path}]
    - [{key: host, from: host}, {key: method, from: method}]
    - [{key: a, from: "query:b", otherwise: {key: agent, from: "header:user-agent"}}]
descriptors:
  - key: ip
    cidr: 192.0.2.0/24
    descriptors: [{key: path, rate_limit: {algorithm: sliding_log, requests_per_unit: 1, unit: day}}]
  - {key: a, rate_limit: {algorithm: token_bucket, requests_per_unit: 2, unit: second}}
  - {key: agent, value: "say*", rate_limit: {requests_per_unit: 1, unit: month, calendar: UTC}}
"#;
const OLD_RULES: &str = "{domain: d, descriptors: [{key: remote_address, deny: true}]}";
const LINES_PER_ROUND: u64 = 500;

/// Pieces that mean something to one of the formats, with `|` between them.
const TOKENS: &[u8] =
    b"\"|\" \"|] \"|[|]|\\|\\x|\\x1b|\\u001b|\\u009b|\x1b| |,|:|-|.|%|=|?|://|{|}|null|[]|{}|\
    0|60|-1|1e999|4294967295|99999999999999999999|\xff|\xc3\xa9|\0|\t|\r";

#[derive(clap::Parser)]
struct Command {
    #[command(flatten)]
    args: Args,
}

fn setting(name: &str, default: u64) -> u64 {
    std::env::var(name).map_or(default, |text| text.parse().unwrap())
}

fn token(random: &mut Rng) -> &'static [u8] {
    let tokens: Vec<_> = TOKENS.split(|&byte| byte == b'|').collect();
    random.choice(tokens).unwrap()
}

fn damaged_line(random: &mut Rng) -> Vec<u8> {
    let mut line = random.choice(SAMPLES).unwrap().as_bytes().to_vec();
    for _ in 0..random.usize(1..4) {
        let start = random.usize(..=line.len());
        let end = line.len().min(start + random.usize(..8));
        let other = random.choice(SAMPLES).unwrap().as_bytes();
        let piece = match random.u8(..8) {
            0 => &[],
            1 => &other[random.usize(..other.len())..],
            2 => &[random.u8(b' '..)],
            _ => token(random),
        };
        line.splice(start..end, piece.iter().copied());
    }
    line
}

#[test]
fn every_damaged_line_is_accounted_for_and_safe_to_show() {
    let folder = tempfile::tempdir().unwrap();
    let [rules, old] = [("new", RULES), ("old", OLD_RULES)].map(|(name, text)| {
        let path = folder.path().join(name);
        std::fs::write(&path, text).unwrap();
        path.display().to_string()
    });
    let flags: [&[&str]; 4] = [
        &[],
        &["--against", &old, "--trusted-proxies=10.0.0.0/8"],
        &["--descriptor=a=request.uri", "--descriptor=b=method"],
        &["--field=time=ts", "--field=client_ip=request.host"],
    ];
    let mut random = Rng::with_seed(setting("FUZZ_SEED", 1));
    for round in 0..setting("FUZZ_ROUNDS", 8) as usize {
        let words = ["replay", "--top=1000", "--rules", &rules, "-"];
        let args = Command::parse_from([&words[..], flags[round % flags.len()]].concat()).args;
        let mut replay = Replay::new(&args).unwrap();
        let mut log = Log::new(&args.log, replay.sources().cloned());
        let mut run = |timed, flaws: &mut Flaws| replay.run(&timed, flaws);
        for _ in 0..LINES_PER_ROUND {
            log.add(lines::Line::Text(&damaged_line(&mut random)), &mut run)
                .unwrap();
        }
        log.finish(&mut run).unwrap();

        let mut shown = replay.warnings(&log).join("\n").into_bytes();
        let report = replay.report(log.flaws, args.top.into());
        report.write(&mut shown).unwrap();
        let shown = String::from_utf8(shown).unwrap();
        let is_harmless = |letter: char| letter == '\n' || !letter.is_control();
        assert!(shown.chars().all(is_harmless), "round {round}: {shown:?}");

        let totals = &report.totals;
        assert!(totals.calls > 0 && totals.unreadable > 0, "round {round}");
        assert_eq!(totals.calls + totals.unreadable, LINES_PER_ROUND);
        let causes = report.unmatched_causes.iter();
        assert_eq!(
            causes.map(|cause| cause.calls).sum::<u64>(),
            totals.unmatched
        );
    }
}

/// A line as each text format writes it for a client's path and user agent.
fn text_lines(path: &[u8], agent: &[u8]) -> [Vec<u8>; 5] {
    let as_sent = |byte: u8| vec![byte];
    let in_hex = |byte: u8| match byte {
        b'"' | b'\\' | ..b' ' | 0x7f.. => format!("\\x{byte:02X}").into(),
        _ => vec![byte],
    };
    let as_apache = |byte: u8| match byte {
        b'"' | b'\\' | b'\t' => byte.escape_ascii().collect(),
        _ => in_hex(byte),
    };
    let line = |escape: &dyn Fn(u8) -> Vec<u8>, [start, middle, end]: [&str; 3]| {
        let mut line = start.as_bytes().to_vec();
        line.extend(path.iter().copied().flat_map(escape));
        line.extend(middle.bytes());
        line.extend(agent.iter().copied().flat_map(escape));
        line.extend(end.bytes());
        line
    };
    let envoy = r#"[2025-03-01T12:00:00Z] "GET "#;
    let common = r#"shop 192.0.2.1 - - [01/Mar/2025:12:00:00 +0000] "GET "#;
    let combined = r#" HTTP/1.1" 200 5 "-" ""#;
    let alb = r#"h2 2025-03-01T12:00:00Z app/a 192.0.2.1:1 - 0 0 0 200 - 1 2 "GET https://shop"#;
    let sizes = r#" HTTP/2" 200 - 0 5 2 1 "192.0.2.1" ""#;
    let istio_sizes = r#" HTTP/2" 200 - via_upstream - "-" 0 5 2 1 "-" ""#;
    let istio_end = r#"" "id" "shop" "-" - - 10.0.0.1:80 192.0.2.1:1 - default"#;
    [
        line(&as_sent, [envoy, sizes, r#"" "id" "shop" "-""#]),
        line(&as_sent, [envoy, istio_sizes, istio_end]),
        line(&in_hex, [common, combined, "\""]),
        line(&as_apache, [common, combined, "\""]),
        line(&in_hex, [alb, r#" HTTP/2.0" ""#, "\" - -"]),
    ]
}

#[test]
fn no_path_or_user_agent_changes_what_is_read_of_a_line() {
    let parser = Parser::default();
    let mut random = Rng::with_seed(setting("FUZZ_SEED", 1));
    for _ in 0..setting("FUZZ_ROUNDS", 8) * LINES_PER_ROUND / 5 {
        let mut text = || -> Vec<u8> {
            let pieces = (0..random.usize(1..6)).flat_map(|_| token(&mut random));
            let is_in_header = |byte: &u8| *byte == b'\t' || !byte.is_ascii_control();
            pieces.copied().filter(is_in_header).collect()
        };
        let mut path = [b"/", &text()[..]].concat();
        path.retain(|&byte| byte != b' ');
        let agent = text().trim_ascii().to_vec();
        for line in text_lines(&path, &agent) {
            let shown = line.escape_ascii();
            let Ok(record) = parser.parse(&line) else {
                // Only Envoy leaves quotes as they came.
                let is_ambiguous = agent.windows(3).any(|part| part == b"\" \"");
                assert!(line.starts_with(b"[") && is_ambiguous, "{shown}");
                continue;
            };
            let request = record.request.unwrap();
            assert_eq!(
                request.hops,
                ["192.0.2.1".parse::<std::net::IpAddr>().unwrap()],
                "{shown}"
            );
            assert_eq!(request.host.as_deref(), Some(&b"shop"[..]), "{shown}");
            let uri = request.uri.unwrap();
            assert_eq!(
                uri.strip_prefix(b"https://shop").unwrap_or(&uri),
                path,
                "{shown}"
            );
            match request.headers.get(http::header::USER_AGENT) {
                Some(read) => assert_eq!(read.as_bytes(), agent, "{shown}"),
                None => assert!(agent.is_empty() || agent == b"-", "{shown}"),
            }
        }
    }
}
