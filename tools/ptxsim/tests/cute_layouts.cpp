// Prints where CuTe says each lane's elements lie. `tools/build-ptx check` compares the output with
// cute_layouts.txt, which the simulator's tests hold it to.
#include <cstdio>

// On the host CuTe has no addresses in shared memory, so it complains and takes 0, as the table wants.
#define printf(...) std::snprintf(nullptr, 0, "")
#include <cute/arch/util.hpp>
#undef printf

#include <cute/tensor.hpp>
#include <cute/atom/copy_traits_sm75.hpp>
#include <cute/atom/mma_traits_sm80.hpp>
#include <cute/atom/mma_traits_sm90_gmma.hpp>

// One line: the name, then for each lane in turn the index of each of its elements, which are `step` units wide.
template <class Layout>
void show(const char* name, const char* part, int step) {
    std::printf("%s.%s", name, part);
    for (int lane = 0; lane < 32; lane++)
        for (int value = 0; value < int(cute::size<1>(Layout{})); value += step)
            std::printf(" %d", int(Layout{}(lane, value)) / step);
    std::printf("\n");
}

// Indices are m + 16 k in A, n + 8 k in B, and m + 16 n in C.
template <class Atom>
void show_mma(const char* name) {
    show<typename cute::MMA_Traits<Atom>::ALayout>(name, "a", 1);
    show<typename cute::MMA_Traits<Atom>::BLayout>(name, "b", 1);
    show<typename cute::MMA_Traits<Atom>::CLayout>(name, "c", 1);
}

template <class Atom>
void show_ldmatrix(const char* name) {
    show<typename cute::Copy_Traits<Atom>::SrcLayout>(name, "from", 16);
    show<typename cute::Copy_Traits<Atom>::DstLayout>(name, "to", 16);
}

// A layout is the sum of a thread's first index and a value's offset, which for a warpgroup are far shorter than a table.
template <class Layout>
void show_terms(const char* name) {
    std::printf("%s.threads", name);
    for (int thread = 0; thread < int(cute::size<0>(Layout{})); thread++) std::printf(" %d", int(Layout{}(thread, 0)));
    std::printf("\n%s.values", name);
    for (int value = 0; value < int(cute::size<1>(Layout{})); value++) std::printf(" %d", int(Layout{}(0, value)));
    std::printf("\n");
}

// Indices are m + 64 k in A and m + 64 n in C. For B, each n in turn has the place in shared memory of every eighth k.
void show_wgmma() {
    using namespace cute;
    using Traits = MMA_Traits<SM90_64x128x16_F32F16F16_RS<GMMA::Major::K, GMMA::Major::K>>;
    show_terms<Traits::ALayout>("wgmma.a");
    show_terms<Traits::CLayout>("wgmma.c");
    alignas(1024) static half_t memory[128 * 64];
    auto b = make_tensor(make_smem_ptr(&memory[0]), tile_to_shape(GMMA::Layout_K_SW128_Atom<half_t>{}, Shape<_128, _64>{}));
    std::printf("wgmma.b");
    for (int n = 0; n < 128; n++)
        for (int k = 0; k < 64; k += 8) std::printf(" %d", int(&b(n, k) - memory));
    uint64_t descriptor = GMMA::make_gmma_desc<GMMA::Major::K>(local_tile(b, Shape<_128, _16>{}, make_coord(0, 0))).desc_;
    std::printf("\nwgmma.descriptor %llu\n", static_cast<unsigned long long>(descriptor));
}

int main() {
    show_mma<cute::SM80_16x8x8_F32TF32TF32F32_TN>("tf32");
    show_mma<cute::SM80_16x8x16_F32F16F16F32_TN>("f16");
    show_mma<cute::SM80_16x8x16_F16F16F16F16_TN>("f16sums");
    show_mma<cute::SM80_16x8x32_S32S8S8S32_TN>("s8");
    show_ldmatrix<cute::SM75_U32x1_LDSM_N>("x1");
    show_ldmatrix<cute::SM75_U32x2_LDSM_N>("x2");
    show_ldmatrix<cute::SM75_U32x4_LDSM_N>("x4");
    show_ldmatrix<cute::SM75_U16x2_LDSM_T>("x1.trans");
    show_ldmatrix<cute::SM75_U16x4_LDSM_T>("x2.trans");
    show_ldmatrix<cute::SM75_U16x8_LDSM_T>("x4.trans");
    show_wgmma();
}
