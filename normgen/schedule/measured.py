"""Every number of the schedules that a clock gave, all on an H100, each with its reason.

What a GPU guarantees, such as its shared memory, is in target.py.
"""

# ---- What things cost. `python -m benchmarks.hunt --time` prints how well these predict the clock. ----

MEMORY_BYTES_PER_US = 2_970_000  # a large copy
BYTES_PER_PIECE = 28  # as if so many more were moved, for each piece of a row that a team takes
BYTES_PER_ODD_PIECE = 64  # and these too, unless the rows are whole cache lines
SHORT_COLUMNS = 1.7  # times as long, for a team whose vectors are a quarter of the longest
SINGLE_ELEMENTS = 1.5  # and for rows that are read two bytes at a time
L2_BYTES_PER_US = 7_000_000
L2_KEEPS_BYTES = 24_000_000  # of its 50 MB, since each half holds its own copy of a line
L1_KEEPS_BYTES = 32_768  # a tensor this small is not fetched from L2 again by each block
ATOMIC_BYTES_PER_US = 1_500_000  # counted in whole sectors
WRITTEN_LINES_PER_US = 55_000  # that L2 takes, however little of each
COUNTS_PER_US = 30_000  # atomics at random places, whose results a thread waits for
SHORTEST_BURST = 64  # bytes; memory moves this much for any less at a random place
CYCLES_PER_US = 1755
INSTRUCTIONS_PER_CYCLE = 3.9  # of a warp, in one SM, whose four schedulers are never all busy
CYCLES_PER_INSTRUCTION = 2.0  # for a warp that has its scheduler to itself
INSTRUCTIONS_PER_THREAD = 25  # to find its place
CACHED_INSTRUCTIONS = 1750  # of unrolled code; longer code is slow to fetch, and outgrows the registers
INSTRUCTIONS_PER_DOUBLING = 1200  # each so many beyond add its plain time again
LAUNCH_US = 1.0  # of a kernel that starts while the one before it drains
LOAD_US = 0.48  # from asking to having
IN_STEPS = 1.9  # times that where all ask at once: a team's blocks, or a few warps that merge in turns
INDEX_SHARE = 0.6  # of that for an index, which is often in the cache
BARE_REGISTERS = 20  # that a thread needs beside its values
REGISTER_SLACK = 1.1  # the compiler finds a way round a shortage of up to this much
SPILLED_BYTES = (12, 24)  # that pass L2 for each one beyond; the second where shared memory crowds out L1
HARMLESS_SPILL = 63  # bytes for a thread; past it, a third fewer blocks on an SM are up to 2.7 times as fast
SHUFFLE_US = 0.045
BARRIER_US = 0.08  # a merge through shared memory
CLUSTER_MEETING_US = 0.1  # what fetching ahead does not hide
TEAM_MEETING_US = 4.0
TEAMS_THAT_HIDE = 4  # more teams side by side hide no more of each other's meetings
OVERLAP = 3  # a kernel takes this norm of the times of its resources, which never overlap in full

# ---- The search. ----

# Which is tried first of work that has not been tiled yet.
PER_ROUND = 0.2  # it is taken for this share slower than its bytes alone, for each round of reduction in it
SHORT_VECTORS = 1.2  # and this much slower again if its vectors are a quarter of the longest, or less
UNUSUAL = 1.03  # a tiling other than a family's usual one must promise this much more, for the model's errors
PER_REGISTER = 0.0002  # and this too with unrolled dims, whose registers are the hardest to foresee
DETOUR = 1.15  # the price of a tiling with which a call in place, such as a rotary one, needs a temporary
PLACES_HANDED_OVER = 2.0  # and of leaving the end of an `argtop` to a launch that the host must make too
LONGEST_RANKED = 1 << 16  # elements, up to which a row's places are never found a kernel at a time
LONGEST_PICKED_ROW = 1024  # elements, up to which another tiling does without at no cost
EXCESS_BYTES_PER_US = 100_000  # the price of a workspace that is larger than the op's tensors
BRIEF_US = 8.0  # kernels under this gain more by sharing a launch than they lose by sharing its limits
UNKNOWN_STRIDE = 1 << 16  # elements, for a stride that is an argument

# ---- Loops of one thread. ----

LONGEST_UNROLLED = 16  # of one dim; past this the loads in flight are enough, and code only grows
MOST_UNROLLED = 81  # of all such dims together
SHORTEST_LOOP = 5
WORTH_SHARING = (
    1 << 16
)  # elements of a tensor that a loop may keep in registers; a smaller one stays in L1 or L2
LONGEST_LOOP = 1024  # a running sum loses accuracy with its length, and a grid of few threads its speed
BYTES_PER_THREAD = 288  # of loads in registers; with more, too few warps fit an SM
BYTES_PER_TURN = 64  # that a thread asks for before it waits
FEWEST_TRADED = 3  # pieces of a vector, from which it pays to store it through shared memory
MOST_CANDIDATE_SOURCES = 16  # that a destination compares itself with; more cost more than atomics
FEWEST_MISSES = 8  # destinations for each of those, from which atomics may cost less all the same
# (Sources for each destination, slots of its bucket). Under one in a thousand overflows if ids are spread.
BUCKET_SLOTS = ((2, 8), (6, 16), (16, 32))

WORTH_HOISTING = 16  # instructions of a value, and elements that share it, from which it may get a kernel

# ---- The row family. ----

SPARE_REGISTERS = 28  # for addresses, statistics and temporaries
BYTES_IN_FLIGHT = 36 * 1024  # that an SM should have on its way; more makes memory slower
BYTES_PER_MERGE = 4096  # more of them, since each merge is time in which nothing is asked for
COSTLY_INSTRUCTIONS_PER_BYTE = 5  # from here arithmetic holds back an SM that has only a few warps
MOST_SHARING = 128  # rows that may have the same element of a load which is fetched ahead
TILES_PER_WORKER = 256  # a running sum loses accuracy with its length, so no block adds more
CLUSTER_SHARE = 1280  # vectors; a longer row is better split, and a much shorter share is bound by latency
SMALL_DOMAIN = 1 << 22  # elements; below this, latency counts for more than whole cache lines
ROW_PACKS = 4  # vectors for a thread, where registers allow
ROW_REGISTERS = 64  # for the elements of one thread, which leaves room for eight warps on a scheduler
CROWDED_REGISTERS = 100  # from here a thread may do better with half as many elements
SHORT_ROW_BYTES = 48  # a thread with less of a row to fetch takes several rows
BUSY_THREAD_BYTES = 96  # with this much to fetch for each thread, four persistent warps keep memory busy
SHORTEST_RAGGED = 16  # vectors in a row, so that its two partial ones are a small part
UNEVEN_WARPS = 1.1  # the cost of a block whose warps do not share out over four schedulers
WITH_BARRIERS = 1.15  # the cost of a row that is more than a warp's
COLUMN_PACKS = (6, 12)  # rows for a thread whose lanes are slabs, without side sums and with them

# ---- The team family. ----

SOLO_BYTES = 160 * 1024  # one block gets through this much in about the time that a team needs to meet
SHORT_PIECE_BYTES = 256  # a contiguous piece of a slab below this is read together with its neighbours
COLUMN_LINES = (128, 256)  # bytes; narrow tiles let more of a slab stay on chip, and wide ones suit memory
LARGE_TEAM = 16  # blocks; from here half as many, of twice the size, meet sooner

# ---- The other families. ----

SELDOM_THREADS = 8  # for a row that few calls touch
GENERAL_THREADS = 256
GENERAL_PACKS = 4
SLICE_BYTES = 512  # of a picked row; shorter pieces at random places would slow memory down
BUCKET_SLICE_BYTES = 1024  # longer, since a thread first waits for its bucket
TABLE_THREADS = (512, 1024)  # the second where atomics on columns would collide on banks
SHORTEST_TABLE_WORK = 64  # rows for each block, below which filling its table does not pay

# ---- Running sums, and runs of one segment. ----

BUSY_THREADS = 1024  # on an SM, which then keep memory busy
SCAN_PACKS = (2, 8)  # the second where a vector has little of the dim
SCAN_THREADS = (128, 1024)  # the second where blocks are few
LONGEST_SCAN = 1 << 16  # elements, which one block goes through in about the time of two more launches
FEWEST_SCANNED = 64  # sums side by side, which keep memory busy however long they are
SCAN_CHUNK = 4096
RUN_PACKS = 2  # rows that a thread has on their way; more cost warps
RUN_ROWS = (8, 32)  # for a thread; the second where they are neighbours, and so spare atomics
SHORTEST_SAMPLED = 4  # rows of a segment; a sample of fewer spares nothing

# ---- `argtop`. ----

MOST_RANKED_VISITS = 1 << 15  # places times elements of a row; more rounds make code that is slow to compile
MOST_RIVALS = 1024  # that each compare themselves with all the others
