// `small-ppo` or, with WITH_sac defined, `small-sac`, on RLtools' own Pendulum. `make bench-small` builds it.
#include <rl_tools/operations/cpu_mux.h>

#include <rl_tools/nn/optimizers/adam/instance/operations_generic.h>
#include <rl_tools/nn/operations_cpu_mux.h>
#include <rl_tools/nn/layers/sample_and_squash/operations_generic.h>
#include <rl_tools/nn/layers/standardize/operations_generic.h>
#include <rl_tools/rl/environments/pendulum/operations_cpu.h>
#include <rl_tools/nn_models/mlp_unconditional_stddev/operations_generic.h>
#include <rl_tools/nn_models/mlp/operations_generic.h>
#include <rl_tools/nn_models/random_uniform/operations_generic.h>
#include <rl_tools/nn_models/sequential/operations_generic.h>
#include <rl_tools/nn/optimizers/adam/operations_generic.h>
#include <rl_tools/rl/algorithms/ppo/loop/core/operations_generic.h>
#include <rl_tools/rl/algorithms/sac/loop/core/operations_generic.h>

namespace algorithms = rl_tools::rl::algorithms;
namespace pendulum = rl_tools::rl::environments::pendulum;
using Device = rl_tools::devices::DEVICE_FACTORY<>;
using Index = Device::index_t;
using Numbers = rl_tools::numeric_types::Policy<float>;
using Random = Device::SPEC::RANDOM::ENGINE<>;
using Pendulum = rl_tools::rl::environments::Pendulum<pendulum::Specification<float, Index>>;

// Their default networks are 64-64 ReLU.
#ifdef WITH_sac
struct Settings : algorithms::sac::loop::core::DefaultParameters<Numbers, Index, Pendulum> {
    struct SAC_PARAMETERS : algorithms::sac::DefaultParameters<Numbers, Index, Pendulum::ACTION_DIM> {
        static constexpr Index ACTOR_BATCH_SIZE = 100, CRITIC_BATCH_SIZE = 100;
    };
    static constexpr Index STEP_LIMIT = 10000;
};
using Config = algorithms::sac::loop::core::Config<Numbers, Index, Random, Pendulum, Settings>;
#else
struct Settings : algorithms::ppo::loop::core::DefaultParameters<Numbers, Index, Pendulum> {
    static constexpr Index N_ENVIRONMENTS = 4, ON_POLICY_RUNNER_STEPS_PER_ENV = 1024, BATCH_SIZE = 256;
    static constexpr Index DATASET_SIZE = 4 * 1024;
    static constexpr Index STEP_LIMIT = 300000 / (4 * 1024) + 1;
    static constexpr bool NORMALIZE_OBSERVATIONS = true;
    static constexpr Index EPISODE_STEP_LIMIT = Pendulum::EPISODE_STEP_LIMIT;
    struct PPO_PARAMETERS : algorithms::ppo::DefaultParameters<Numbers, Index, BATCH_SIZE> {
        static constexpr Index N_EPOCHS = 2;
        static constexpr float GAMMA = 0.9;
    };
};
using Config = algorithms::ppo::loop::core::Config<Numbers, Index, Random, Pendulum, Settings>;
#endif

int main() {
    Device device;
    static Config::State<Config> state;
    rl_tools::malloc(device, state);
    rl_tools::init(device, state, 0);
    while (!rl_tools::step(device, state)) {}
}
