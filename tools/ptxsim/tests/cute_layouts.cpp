// Prints where CuTe says each lane's elements lie. `tools/build-ptx check` compares the output with
// cute_layouts.txt, which the simulator's tests hold it to.
#include <cstdio>

#include <cute/atom/copy_traits_sm75.hpp>
#include <cute/atom/mma_traits_sm80.hpp>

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

int main() {
    show_mma<cute::SM80_16x8x8_F32TF32TF32F32_TN>("tf32");
    show_mma<cute::SM80_16x8x16_F32F16F16F32_TN>("f16");
    show_mma<cute::SM80_16x8x32_S32S8S8S32_TN>("s8");
    show_ldmatrix<cute::SM75_U32x1_LDSM_N>("x1");
    show_ldmatrix<cute::SM75_U32x2_LDSM_N>("x2");
    show_ldmatrix<cute::SM75_U32x4_LDSM_N>("x4");
    show_ldmatrix<cute::SM75_U16x2_LDSM_T>("x1.trans");
    show_ldmatrix<cute::SM75_U16x4_LDSM_T>("x2.trans");
    show_ldmatrix<cute::SM75_U16x8_LDSM_T>("x4.trans");
}
