// Draws a token as `Sampling` in src/program/sampling.rs does, by the method of kernels/draw.cu. A workgroup takes an
// output. The token takes a summary's three words.

@group(0) @binding(6) var<storage, read_write> pool: array<u32>;

const RUN = 128u;
const THREADS = 256u;
const MOST_TOP_K = 128u;
const MOST_BANNED = 10u;
const LISTED = 8u;
const LEAST = -3.4e38;

struct Sampling {
    top_k: u32,
    top_p: f32,
    min_p: f32,
    temperature: f32,
    uniform: f32,
    vocabulary: u32,
    // Where the step's words list them.
    banned: u32,
}

struct Candidate {
    logit: f32,
    token: u32,
}

var<workgroup> bests: array<Candidate, THREADS>;
var<workgroup> listed: array<Candidate, MOST_TOP_K * LISTED>;
var<workgroup> sorted: array<Candidate, MOST_TOP_K>;
var<workgroup> lowest: Candidate;

fn sampling_of(output: u32) -> Sampling {
    let first = scored_token(output);
    let floats = bitcast<vec4<f32>>(vec4(step[first + 1], step[first + 2], step[first + 3], step[first + 4]));
    return Sampling(step[first], floats.x, floats.y, floats.z, floats.w, step[first + 5], first + 6);
}

fn beats(own: Candidate, other: Candidate) -> bool {
    return own.logit > other.logit || (own.logit == other.logit && own.token < other.token);
}

// Of the runs that were picked of an output's logits, or of all of them if none were.
fn candidate_at(output: u32, index: u32) -> Candidate {
    let runs = step[2];
    if runs == 0 { return Candidate(arena[at(p.out, output) + index], index); }
    let run = p.picked + (output * runs + index / RUN) * (1 + RUN);
    return Candidate(arena[run + 1 + index % RUN], u32(arena[run]) * RUN + index % RUN);
}

fn allows(sampling: Sampling, candidate: Candidate) -> bool {
    var is_allowed = candidate.logit > LEAST && candidate.token < min(sampling.vocabulary, p.out.y);
    for (var i = 0u; i < turns(MOST_BANNED); i++) { is_allowed &= candidate.token != step[sampling.banned + i]; }
    return is_allowed;
}

fn weight(place: u32, temperature: f32) -> f32 {
    return exp(max((sorted[place].logit - sorted[0].logit) / temperature, -100.0));
}

fn choose(sampling: Sampling) -> u32 {
    var count = 0u;
    var all = 0.0;
    for (; count < sampling.top_k && sorted[count].logit > LEAST; count++) { all += weight(count, 1.0); }
    if count == 0 { return 0u; }

    var before = 1.0;
    var kept_total = 1.0;
    var kept = 1u;
    for (; kept < count; kept++) {
        let is_in_head = sampling.top_p >= 1.0 || before < sampling.top_p * all;
        if !is_in_head || weight(kept, 1.0) < sampling.min_p { break; }
        before += weight(kept, 1.0);
        kept_total += weight(kept, sampling.temperature);
    }

    var sum = 1.0;
    var chosen = 0u;
    while chosen + 1 < kept && sum <= sampling.uniform * kept_total {
        chosen++;
        sum += weight(chosen, sampling.temperature);
    }
    return sorted[chosen].token;
}

@compute @workgroup_size(THREADS)
fn main(@builtin(local_invocation_index) lane: u32, @builtin(workgroup_id) id: vec3<u32>) {
    let output = id.x;
    let sampling = sampling_of(output);
    let candidates = select(step[2] * RUN, p.out.y, step[2] == 0);

    // No two threads' are equal, so their ranks all differ.
    let none = Candidate(LEAST, ~lane);
    var best = none;
    for (var index = lane; index < candidates; index += THREADS) {
        let candidate = candidate_at(output, index);
        if beats(candidate, best) && allows(sampling, candidate) { best = candidate; }
    }
    bests[lane] = best;
    if lane < MOST_TOP_K { sorted[lane] = none; }
    workgroupBarrier();
    var rank = 0u;
    for (var other = 0u; other < turns(THREADS); other++) { rank += u32(beats(bests[other], best)); }
    if rank == sampling.top_k - 1 { lowest = best; }
    workgroupBarrier();

    let own = rank * LISTED;
    var count = 0u;
    if rank < sampling.top_k {
        for (var index = lane; index < candidates && count < LISTED; index += THREADS) {
            let candidate = candidate_at(output, index);
            if !beats(lowest, candidate) && allows(sampling, candidate) {
                listed[own + count] = candidate;
                count++;
            }
        }
        for (var i = count; i < LISTED; i++) { listed[own + i] = none; }
    }
    workgroupBarrier();
    for (var i = own; i < own + count; i++) {
        var place = 0u;
        for (var other = 0u; other < sampling.top_k * LISTED; other++) { place += u32(beats(listed[other], listed[i])); }
        if place < sampling.top_k { sorted[place] = listed[i]; }
    }
    workgroupBarrier();
    if lane > 0 { return; }
    pool[3 * output] = choose(sampling);
    pool[3 * output + 1] = 0u;
    pool[3 * output + 2] = 0u;
}
