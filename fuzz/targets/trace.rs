//! Any file is either a trace in time order or an error.
#![no_main]

use driftgate_fuzz::seed;
use driftgate_sim::trace::{Columns, Trace};

const SEEDS: [&str; 9] = [
    "time,key,cost,node\n2.5,bob,3,a\n1,\"al,ice\",,b\n",
    "\u{feff}Requests\r\n\r\nTimestamp;User;Tokens\r\n31.12.2024 23:59:59,5;bob;1.000\r\n",
    "date\ttime\tip\n2024-02-29\t01:02:03.456\t::1\n2024-03-01\t1:02 PM\t::2\n",
    "ts,client\n1700000000123,a\n1.7e12,b\n",
    "time,key\n2024-05-06T07:08:09.123456789+02:00,a\n\"Mon, 06 May 2024 07:08:09 GMT\",b\n",
    "time,key\n12/31/24 11:59 pm,a\n1/2/25 0:00,b\n",
    "{\"time\":\"2024-05-06T07:08:09Z\",\"key\":\"a\\n\",\"cost\":2}\n{\"time\":\"2024-05-06 07:08:10\",\"key\":7}\n",
    "{\"ts\":1700000000.25,\"request\":{\"remote_ip\":\"192.0.2.1\"}}\n",
    "192.0.2.1 - bob [10/Oct/2000:13:55:36 -0700] \"GET /a?b HTTP/1.0\" 200 2326 \"-\" \"a \\\"b\\\"\"\n\
     example.org - - [01/Jul/1995:00:00:01 +0400] \"GET /\" 304 -\n",
];

libfuzzer_sys::fuzz_target!(init: seed(SEEDS), |file: &[u8]| {
    match Trace::from_reader("input", file, &Columns::default()) {
        Ok(trace) => {
            assert!(!trace.requests().is_empty() && !trace.notes().is_empty());
            assert!(trace.requests().is_sorted_by_key(|request| request.time));
            for request in trace.requests() {
                assert!((request.key as usize) < trace.keys().len());
                assert!(request.node.is_none_or(|node| usize::from(node) < trace.nodes().len()));
            }
        }
        Err(error) => assert!(error.to_string().starts_with("input:")),
    }
});
