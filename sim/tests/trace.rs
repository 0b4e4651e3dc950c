//! The trace reader, on files as programs and people write them.

use std::io::Write;
use std::path::Path;
use std::time::Duration;

use driftgate_sim::trace::{Columns, Trace};
use flate2::Compression;
use flate2::write::GzEncoder;
use rand::{RngExt, SeedableRng};

type Row = (f64, String, u64);

fn columns(toml: &str) -> Columns {
    toml::from_str(toml).unwrap()
}

fn read(file: impl AsRef<[u8]>, options: &str) -> Trace {
    Trace::from_reader("t", file.as_ref(), &columns(options)).unwrap()
}

fn error(file: impl AsRef<[u8]>, options: &str) -> String {
    Trace::from_reader("t", file.as_ref(), &columns(options))
        .unwrap_err()
        .to_string()
}

fn rows(trace: &Trace) -> Vec<Row> {
    let key = |index: u32| trace.keys()[index as usize].to_string();
    trace
        .requests()
        .iter()
        .map(|r| (r.time as f64 / 1e9, key(r.key), r.cost))
        .collect()
}

#[track_caller]
fn assert_reads(file: impl AsRef<[u8]>, options: &str, expected: &[(f64, &str, u64)]) {
    let trace = read(&file, options);
    let expected: Vec<Row> = expected
        .iter()
        .map(|&(time, key, cost)| (time, key.into(), cost))
        .collect();
    let shown = String::from_utf8_lossy(file.as_ref());
    assert_eq!(rows(&trace), expected, "{shown}");
    assert_eq!(trace.unreadable().examples, [], "{shown}");
}

fn gzip(text: &str) -> Vec<u8> {
    let mut encoder = GzEncoder::new(Vec::new(), Compression::fast());
    encoder.write_all(text.as_bytes()).unwrap();
    encoder.finish().unwrap()
}

const PLAIN: &str = "time,key,node,cost\n0.5,alice,us-0,2\n1500,bob,,1200\n";
const PLAIN_ROWS: &[(f64, &str, u64)] = &[(0.5, "alice", 2), (1500.0, "bob", 1200)];
const COMBINED: &str = r#"10.0.0.1 - - [17/May/2015:10:05:03 +0000] "GET /a?q=1 HTTP/1.1" 200 512 "-" "Agent \"x\" 1"
10.0.0.2 - frank lee [17/May/2015:12:05:01 +0200] "GET /b HTTP/1.1" 304 - "-" "never closed
"#;

#[test]
fn a_plain_trace_keeps_its_times_and_nodes() {
    assert_reads(PLAIN, "", PLAIN_ROWS);
    let trace = read(PLAIN, "");
    let nodes: Vec<_> = trace
        .requests()
        .iter()
        .map(|request| request.node)
        .collect();
    assert_eq!(
        (nodes, trace.nodes()),
        (vec![Some(0), None], &["us-0".into()][..])
    );
    assert_eq!(
        (trace.epoch(), trace.span()),
        (None, Duration::from_secs(1500))
    );
}

#[test]
fn files_as_people_save_them_read_like_the_clean_one() {
    for file in [
        "\u{feff}Time,KEY,Cost\r\n0.5,alice,2\r\n1500,bob,1200",
        "time,key,cost\r0.5,alice,2\r1500,bob,1200\r",
        "time;key;cost\n0,5;alice;2\n1.500;bob;1.200\n",
        "time\tkey\tcost\n5e-1\talice\t2.0\n1500\tbob\t1 200\n",
        "time | key | cost\n0.5 | alice | 2\n1500 | bob | 1200\n",
        "time  key   cost\n0.5   alice 2\n1500  bob   1200\n",
        "Requests by time\nDate,2024-05-01\n\ntime,key,cost,\n,,,\n0.5,alice,2,\n\n1500,bob,\"1,200\",\n",
        "\"time\", \"key\", \"cost\"\n\"0.5\", \"alice\", \"2\"\n# half-way\n\"1,500.0\",\"bob\",\"1200\"\n",
        "time,key,cost\n1500,bob,1200\ntime,key,cost\n0.5,alice,2\n",
        "note,time_ms,user,cost\n\"two\n\"\"lines\"\", too\",500,alice,2\n\"unclosed,1500000,bob,1200\n",
        "{\"time\":0.5,\"key\":\"al\\u0069ce\",\"cost\":2}\n{\"Cost\":\"1200\",\"key\":\"bob\",\"time\":1500}\n",
    ] {
        assert_reads(file, "", PLAIN_ROWS);
    }
    let utf16: Vec<u8> = format!("\u{feff}{PLAIN}")
        .encode_utf16()
        .flat_map(u16::to_le_bytes)
        .collect();
    assert_reads(utf16, "", PLAIN_ROWS);
    assert_reads(
        "0.5,alice,2\n1500,bob,1200\n",
        "time='#1'\nkey='#2'\ncost='#3'",
        PLAIN_ROWS,
    );
}

#[test]
fn gzip_is_read_to_the_last_member_and_refused_when_cut_short() {
    let whole = [
        gzip("time,key,cost\n0.5,alice,2\n"),
        gzip("1500,bob,1200\n"),
    ]
    .concat();
    assert_reads(&whole, "", PLAIN_ROWS);
    assert!(error(&whole[..whole.len() - 12], "").contains("cut short"));
}

#[test]
fn access_logs_are_sorted_and_keyed_by_client() {
    assert_reads(COMBINED, "", &[(0.0, "10.0.0.2", 1), (2.0, "10.0.0.1", 1)]);
    assert_reads(
        COMBINED,
        "key='user+path'\ncost='bytes+1'",
        &[(0.0, "frank lee /b", 1), (2.0, "- /a", 513)],
    );
    assert_reads(
        COMBINED,
        "key='agent'",
        &[(0.0, "never closed", 1), (2.0, r#"Agent \"x\" 1"#, 1)],
    );
    for head in [
        "::1 - -",
        "site.example:443 ::1 - bob",
        "::1, 10.0.0.9 - -",
        "May  1 10:00:00 web nginx: ::1 - -",
        "::1 ident -",
        "::1 ident bob",
    ] {
        assert_reads(
            format!("{head} [17/May/2015:10:05:03 +0000] \"GET /\" 200 1"),
            "",
            &[(0.0, "::1", 1)],
        );
    }
}

#[test]
fn nested_json_fields_are_found_and_the_client_beats_the_host() {
    let line = r#"{"ts":1700000000.25,"host":"site","request":{"client_ip":"::1","headers":{"Api-Key":["k"]}}}"#;
    assert_reads(line, "key='request.client_ip'", &[(0.0, "::1", 1)]);
    assert_reads(line, "", &[(0.0, "k", 1)]);
    assert_reads(line.replace("Api-Key", "Accept"), "", &[(0.0, "::1", 1)]);
}

#[test]
fn every_spelling_of_an_instant_gives_the_same_instant() {
    for time in [
        "1700158620",
        "1700158620000",
        "1700158620000000",
        "1700158620000000000",
        "1.70015862e9",
        "2023-11-16T18:17:00Z",
        "2023-11-16 18:17:00.0000000",
        "2023-11-16 18:17",
        "2023-11-16T19:17:00+01:00",
        "2023-11-16 19:17:00+01",
        "2023-11-16 18:17:00,000",
        "2023-11-16 18:17:00 +0000 UTC",
        "2023/11/16 18:17:00 UTC",
        "20231116T181700Z",
        "11/16/2023 6:17:00 PM",
        "11/16/23 6:17 pm",
        "16/11/2023 18:17",
        "16.11.2023 18:17:00",
        "[16/Nov/2023:13:17:00 -0500]",
        "Thu, 16 Nov 2023 18:17:00 GMT",
        "November 16, 2023 18:17:00",
        "Nov 16, 2023 @ 18:17:00.000",
    ] {
        let epoch = read(format!("time\tkey\n{time}\ta\n"), "").epoch();
        assert_eq!(epoch, Some(Duration::from_secs(1_700_158_620)), "{time}");
    }
}

#[test]
fn a_date_and_a_time_in_two_columns_are_put_together() {
    let expected = [(0.0, "a", 1), (2.0, "b", 1)];
    assert_reads(
        "date,time,ip\n2024-05-01,23:59:59,a\n2024-05-02,00:00:01,b\n",
        "",
        &expected,
    );
    assert_reads(
        "#Version: 1.0\n#Fields: date time x y z w c-ip\n2024-05-01\t23:59:59\t-\t-\t-\t-\ta\n2024-05-02\t00:00:01\t-\t-\t-\t-\tb\n",
        "",
        &expected,
    );
}

#[test]
fn the_order_of_day_and_month_comes_from_the_file_or_the_user() {
    let two_days = "time,key\n11/02/2024 10:00,a\n12/02/2024 10:00,a\n";
    assert!(error(two_days, "").starts_with("t:2: the time `11/02/2024 10:00` is ambiguous"));
    assert_eq!(
        read(two_days, "time_format='%d/%m/%Y %H:%M'")
            .span()
            .as_secs(),
        86_400
    );
    assert_eq!(
        read(format!("{two_days}13/02/2024 10:00,a"), "")
            .span()
            .as_secs(),
        2 * 86_400
    );
    assert_eq!(
        read("time\n01/02/2024 10:00\n01/02/2024 10:01\n", "")
            .span()
            .as_secs(),
        60
    );
    assert!(error("time;key\n1,234;a\n", "").contains("ambiguous"));
}

#[test]
fn unreadable_lines_are_counted_with_their_cause_and_the_rest_are_kept() {
    let good = "9,z,1\n".repeat(7);
    let trace = read(
        format!("time,key,cost\nsoon,a,1\n1,,1\n1,a,-3\n1,a,0.5\n1,5,a,1\n1700000000,a,x\n{good}"),
        "",
    );
    assert_eq!((trace.requests().len(), trace.unreadable().count), (7, 6));
    assert_eq!(trace.keys(), ["z".into()]);
    assert_eq!(
        trace.notes()[1..],
        [
            "t: left out 6 unreadable lines",
            "t:2: `soon` is not a number of seconds or a date with a time of day",
            "t:3: the key is missing",
            "t:4: the cost `-3` in `cost` is not a plain whole number",
            "t:5: the cost `0.5` in `cost` is not a plain whole number",
            "t:6: 4 fields, but the header has 3",
        ]
    );
}

#[test]
fn a_point_groups_thousands_only_among_decimal_commas() {
    assert_reads("time;cost\n0,5;4.000\n", "", &[(0.5, "all", 4000)]);
    for file in ["time,cost\n0.5,4.000\n", "time,cost\n0.5,1.500\n"] {
        assert!(error(file, "").contains("is not a plain whole number"));
    }
}

#[test]
fn an_unclosed_quote_swallows_no_other_line() {
    let file = "time,key,agent\n1,a,\"cut\n2,b,plain\n3,c,\"whole\"\n";
    assert_reads(file, "", &[(1.0, "a", 1), (2.0, "b", 1), (3.0, "c", 1)]);
}

#[test]
fn a_file_that_is_no_trace_is_refused_with_the_cause() {
    for (file, options, expected) in [
        ("", "", "t: the file is empty"),
        (
            "time,key\n",
            "",
            "t: there are no requests below the header",
        ),
        (
            "when,who\n1,a\n",
            "",
            "t:1: no time column among `when`, `who`",
        ),
        (
            PLAIN,
            "key='tenant'",
            "t: there is no key column `tenant`; the columns are `time`, `key`",
        ),
        (PLAIN, "time='at'", "t:1: there is no time column `at`"),
        (
            PLAIN,
            "time_format='iso'",
            "t: the time format `iso` is not",
        ),
        ("time\nx\ny\n1\n", "", "t:2: `x` is not a number of seconds"),
        (
            "[\n  {\n    \"time\": 1\n  }\n]\n",
            "",
            "t:1: this is not JSON Lines",
        ),
        (
            "[{\"time\":1,\"key\":\"a\"},{\"time\":2,\"key\":\"b\"}]",
            "",
            "t:1: this is not JSON Lines",
        ),
        ("PK\x03\x04\0\0", "", "t:1: this is not a text file"),
        (
            &"x,".repeat(5000),
            "",
            "t:1: the line has more than the limit of 4096 columns",
        ),
        (
            &"x".repeat(3 << 20),
            "",
            "t:1: the line is longer than the limit of 1 MiB",
        ),
    ] {
        let message = error(file, options);
        assert!(message.starts_with(expected), "{message}");
    }
}

#[test]
fn damaged_files_never_panic() {
    let json = r#"{"time":"11/12/2023 6:17:00,5 PM +01:00","a":{"key":["é"]},"cost":1.2e3}"#;
    let mut rng = rand_pcg::Pcg64::seed_from_u64(1);
    let mut readable = 0;
    for _ in 0..3000 {
        let mut file = [PLAIN, COMBINED, json][rng.random_range(0..3)]
            .as_bytes()
            .to_vec();
        for _ in 0..rng.random_range(1..4) {
            let noise = [
                "\"",
                ",",
                "[",
                "]",
                " - ",
                "\n",
                "é",
                "e99",
                "99999999999",
                ":",
                "-",
                "\\",
                ".",
            ];
            let at = rng.random_range(0..file.len());
            file.splice(
                at..at + rng.random_range(0..2),
                noise[rng.random_range(0..noise.len())].bytes(),
            );
        }
        if let Ok(trace) = Trace::from_reader("t", &file[..], &Columns::default()) {
            assert!(trace.requests().is_sorted_by_key(|request| request.time));
            readable += 1;
        }
    }
    assert!(readable > 1000, "{readable}");
}

#[test]
#[ignore = "needs the real traces"]
fn real_traces_are_read_whole_without_options() {
    let traces = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../shared/traces");
    for (file, requests, keys) in [
        ("nasa-1995-08-01.tsv", 30_969, 2365),
        ("apache-combined.log", 10_000, 1753),
        ("llm-code.csv", 8819, 1),
    ] {
        let trace = Trace::read(&traces.join(file), &Columns::default()).unwrap();
        assert_eq!(
            (
                trace.requests().len(),
                trace.keys().len(),
                trace.unreadable().count
            ),
            (requests, keys, 0)
        );
    }
    let choices = [
        Columns::default(),
        columns("cost='ContextTokens+GeneratedTokens'"),
    ];
    let both = Trace::read_together(&traces.join("llm-code.csv"), &choices).unwrap();
    assert_eq!(
        both.iter()
            .map(|trace| trace.requests()[0].cost)
            .collect::<Vec<_>>(),
        [1, 4818]
    );
}
