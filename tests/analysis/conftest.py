from tests.programs import general_methods as general_methods
